import subprocess
import sys

from sklearn.pipeline import make_pipeline

import crckit
from tests import tiny


def test_a_prediction_imports_no_compiler_and_no_tables(photos, tmp_path):
    model = make_pipeline(tiny.regions(backbone="test_vit"), tiny.head("dml-crc", fine_tune=False))
    crckit.save(model.fit(*photos), tmp_path / "model.crckit")
    command = [sys.executable, "-X", "importtime", "-m", "crckit", "predict"]

    result = subprocess.run(
        [*command, tmp_path / "model.crckit", photos[0][0]],
        capture_output=True,
        text=True,
        check=True,
    )

    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert f" {model.predict(photos[0][:1])[0]} " in result.stdout
    assert "timm.models" in imported and not imported & {"torch._dynamo.utils", "pandas.core"}

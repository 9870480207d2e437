import matplotlib.pyplot as plt
import pytest


@pytest.fixture(autouse=True)
def every_figure_renders():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")

"""Images to features: reading, backbones, regions, augmentation, the cache and devices.

Users import these names from ``crckit``. This module imports nothing, so that reading a folder of
images needs no torch.
"""

BELONGS_TO = "crckit"  # tells this package from any other module called `extractors`

"""ImageFeatures and what fills it: batched passes, the cache, decoded pixels, augmentation."""

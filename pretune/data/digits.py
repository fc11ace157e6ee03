"""scikit-learn's 8 x 8 handwritten digits (Alpaydin and Kaynak, 1998), which need no download."""

import io

from pretune.data.dataset import Dataset, Example
from pretune.seeds import derive_seed

_TEST_IMAGES_A_CLASS = 20


def load_digits() -> Dataset:
    """Cut each class 50/20/30, the same way for every seed, and keep the first test images."""
    from PIL import Image
    from sklearn import datasets

    source = datasets.load_digits()
    names = [str(name) for name in source.target_names]
    groups: list[list[Example]] = [[] for _ in names]
    for index, (ink, label) in enumerate(zip(source.images, source.target.tolist(), strict=True)):
        file = io.BytesIO()
        # PGM holds nothing but the pixels, so an image's hash does not depend on a compressor's version.
        Image.fromarray((255 - ink * 255 / 16).round().astype("uint8")).save(file, "PPM")
        groups[label].append(Example(f"{label}/{index}.pgm", label, file.getvalue()))

    train, val, test = [], [], []
    for group in groups:
        group.sort(key=lambda example: derive_seed(example.name))
        val_start, test_start = round(0.5 * len(group)), round(0.7 * len(group))
        train += group[:val_start]
        val += group[val_start:test_start]
        test += group[test_start:][:_TEST_IMAGES_A_CLASS]
    # A flipped or tightly cropped digit is another digit, or none.
    return Dataset(names, train, val, test, template="a handwritten digit {}.", augment="none", keeps_splits=True)

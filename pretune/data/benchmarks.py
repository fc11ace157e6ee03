"""The published benchmarks that come with a split file, as CoOp (Zhou et al., 2022) lays them out."""

from dataclasses import dataclass

from pretune.data.dataset import PLAIN_TEMPLATE


@dataclass(frozen=True)
class Benchmark:
    folder: str
    split_file: str
    template: str = PLAIN_TEMPLATE


BENCHMARKS = {
    "caltech101": Benchmark("caltech-101", "split_zhou_Caltech101.json"),
    "dtd": Benchmark("dtd", "split_zhou_DescribableTextures.json", "{} texture."),
    "eurosat": Benchmark("eurosat", "split_zhou_EuroSAT.json", "a centered satellite photo of {}."),
    "food101": Benchmark("food-101", "split_zhou_Food101.json", "a photo of {}, a type of food."),
    "oxford_flowers": Benchmark(
        "oxford_flowers", "split_zhou_OxfordFlowers.json", "a photo of a {}, a type of flower."
    ),
    "oxford_pets": Benchmark("oxford_pets", "split_zhou_OxfordPets.json", "a photo of a {}, a type of pet."),
    "stanford_cars": Benchmark("stanford_cars", "split_zhou_StanfordCars.json"),
    "sun397": Benchmark("sun397", "split_zhou_SUN397.json"),
    "ucf101": Benchmark("ucf101", "split_zhou_UCF101.json", "a photo of a person doing {}."),
}


def template_for(split_file: str) -> str:
    """Return the published template of the benchmark whose split file has this name, or the plain one."""
    return next((known.template for known in BENCHMARKS.values() if known.split_file == split_file), PLAIN_TEMPLATE)

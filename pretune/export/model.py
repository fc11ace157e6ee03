"""Writing the MLflow model. It carries pretune's code, so its requirements never name pretune."""

import gc
import logging
import os
import warnings
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from pretune.data import formats
from pretune.parts.core.plugins import Plugin
from pretune.paths import PACKAGE
from pretune.tracking.store import quieten_mlflow

MODEL_FOLDER = "model"

# All that `serving` imports, and what the backbones' tokenizers import in turn.
_REQUIREMENTS = (
    "mlflow",
    "filelock",
    "ftfy",
    "huggingface-hub",
    "numpy",
    "open-clip-torch",
    "pillow",
    "platformdirs",
    "protobuf",
    "psutil",
    "pydantic",
    "pyyaml",
    "safetensors",
    "scikit-learn",
    "sentencepiece",
    "timm",
    "torch",
    "torchvision",
    "transformers",
)


def write_model(
    folder: Path, prompt: Path, classes: list[str], backbone: str | Path, plugins: Sequence[Plugin] = ()
) -> None:
    """The backbone is a name, or a folder that is moved into the model. The plugins are run when it is loaded."""
    quieten_mlflow()
    # MLflow would copy the working folder's uv project into the model, and later install that instead.
    os.environ["MLFLOW_UV_AUTO_DETECT"] = "false"
    from mlflow import pyfunc
    from mlflow.models import Model, ModelSignature
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
    from mlflow.types.schema import Map

    from pretune.export import serving

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    outputs = [ColSpec("string", "label"), ColSpec(Map("double"), "probabilities"), ColSpec("boolean", "trained")]
    outputs += [ColSpec("double", "confidence"), ColSpec("boolean", "unknown", required=False)]
    # Text rather than binary, which MLflow would decode itself and refuse without naming the row.
    signature = ModelSignature(
        Schema([ColSpec("string", "image")]),
        Schema([*outputs]),
        ParamSchema([ParamSpec("classes", "string", classes, (-1,))]),
    )
    model = Model()
    with warnings.catch_warnings():
        # To try an example, MLflow would load the backbone, which a plain export does not need.
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        pyfunc.save_model(
            str(folder),
            loader_module=serving.__name__,
            data_path=str(prompt),
            code_paths=[str(PACKAGE)],
            mlflow_model=model,
            signature=signature,
            pip_requirements=_pinned(),
            model_config={"backbone": backbone} if isinstance(backbone, str) else None,
        )
    data = (folder / model.flavors[pyfunc.FLAVOR_NAME][pyfunc.DATA]).parent
    for place, plugin in enumerate(plugins):  # numbered, since one may build on another's parameters
        plugin.write(data / serving.PLUGINS / f"{place:03}-{plugin.name}")
    if isinstance(backbone, Path):  # only now, since MLflow would copy its gigabytes
        gc.collect()  # the copy that was checked may still map its weights, and Windows would not move them
        backbone.rename(data / serving.BUNDLED)
        model.model_size_bytes = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        model.save(folder / "MLmodel")


def _pinned() -> list[str]:
    names = [*_REQUIREMENTS, *(["pillow-heif"] if formats.is_readable() else [])]
    # PyPI has no local versions, such as torch's +cpu.
    return [f"{name}=={metadata.version(name).partition('+')[0]}" for name in names]

"""The config files: which models to serve, how to batch, and where metrics go."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from attrs import field, frozen

from xlapy.serving.batch_sizes import BatchingParameters
from xlapy.serving.lifecycle.sources import SingleSource, Source, VersionChoice
from xlapy.serving.plugins import Plugins
from xlapy.serving.protocol.messages import Message, read_text
from xlapy.serving.status import Code, ServingError, invalid, log

DEFAULT_METRICS_PATH = "/monitoring/prometheus/metrics"


@frozen
class ModelConfig:
    name: str
    base_path: str
    platform: str = ""
    #: Empty for the server's own.
    backend: str = ""
    choice: VersionChoice = field(factory=VersionChoice)
    labels: Mapping[str, int] = field(factory=dict)
    #: Whether `base_path` is the model itself, and not a folder of versions.
    is_single: bool = False

    def __attrs_post_init__(self) -> None:
        if not self.name or not self.base_path:
            raise invalid(f"a model needs a name and a base_path: {self.name!r} lacks one")

    def source(self, plugins: Plugins) -> Source:
        path = self.base_path
        return SingleSource(Path(path)) if self.is_single else plugins.source(path)


def model_configs(config: Message) -> list[ModelConfig]:
    """An empty file is more likely half-written than a wish to serve nothing, so it is refused."""
    if config.WhichOneof("config") == "custom_model_config":
        raise ServingError(Code.UNIMPLEMENTED, "custom_model_config is not supported")
    if not config.HasField("model_config_list"):
        raise invalid("the ModelServerConfig has no model_config_list")
    models: dict[str, ModelConfig] = {}
    for each in config.model_config_list.config:
        if each.name in models:
            raise invalid(f"Illegal to list model {each.name} multiple times in config list")
        models[each.name] = ModelConfig(
            each.name,
            each.base_path,
            each.model_platform,
            each.backend,
            _version_choice(each.model_version_policy),
            dict(each.version_labels),
        )
    return list(models.values())


def _version_choice(policy: Message) -> VersionChoice:
    match policy.WhichOneof("policy_choice"):
        case "all":
            return VersionChoice(latest=None)
        case "specific":
            return VersionChoice(latest=None, specific=frozenset(policy.specific.versions))
    return VersionChoice(latest=policy.latest.num_versions or 1)


def read_model_configs(path: str, warn: bool = True) -> list[ModelConfig]:
    config = read_text("ModelServerConfig", path)
    if warn and any(each.HasField("logging_config") for each in config.model_config_list.config):
        log.warning("%s: logging_config is ignored; requests are not logged", path)
    try:
        return model_configs(config)
    except ServingError as error:
        raise error.within(path) from None


def read_batching(path: str | Path) -> BatchingParameters:
    message = read_text("BatchingParameters", path)
    if message.pad_variable_length_inputs:
        advice = "different lengths share a batch wherever that is proven to change no answer"
        log.warning("%s: pad_variable_length_inputs is ignored, since %s", path, advice)
    given = {
        each.name: value.value if each.message_type else value
        for each, value in message.ListFields()
        if each.name not in ("thread_pool_name", "pad_variable_length_inputs")
    }
    try:
        return BatchingParameters(**given)
    except ServingError as error:
        raise invalid(f"{path}: {error}") from None


def read_metrics_path(path: str) -> str | None:
    """Where the REST port serves metrics, if it does."""
    if not path or not (config := read_text("MonitoringConfig", path).prometheus_config).enable:
        return None
    return "/" + (config.path or DEFAULT_METRICS_PATH).removeprefix("/")

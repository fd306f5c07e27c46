"""The server's settings. Each field is also a flag of `xlapy serve`, under the same name."""

from __future__ import annotations

from typing import Any, TypeVar

from attrs import field, fields, frozen

from xlapy.serving.batch_sizes import CORES
from xlapy.serving.lifecycle.policy import POLICIES
from xlapy.serving.status import invalid

V = TypeVar("V")

_MOST_THREADS = 4096
_LARGEST_MESSAGE = (1 << 31) - 1
#: In seconds, where requests have no deadline, and where it is shorter than a lost packet's delay.
_USUAL_SILENCE, _SHORTEST_SILENCE = 30.0, 1.0
#: Longer than proxies keep an idle connection, so that they close first and lose no request.
IDLE_SECONDS = 650


def _flag(default: V, text: str, least: float | None = 0, most: float = 1 << 62) -> V:
    made: Any = field(default=default, metadata={"help": text, "range": (least, most)})
    return made  # type: ignore[no-any-return]


@frozen(kw_only=True)
class ServerOptions:
    # TensorFlow Serving's, with its defaults.
    port: int = _flag(8500, "The gRPC port, or 0 for none.", most=65535)
    grpc_socket_path: str = _flag("", "A Unix socket for gRPC.")
    rest_api_port: int = _flag(0, "The REST port, or 0 for none.", most=65535)
    rest_api_timeout_in_ms: int = _flag(30_000, "The deadline of a REST request; 0 is none.")
    rest_api_enable_cors_support: bool = _flag(False, "Send CORS headers.")
    rest_api_num_threads: int = _flag(
        4 * CORES, "Threads that run requests that are not batched.", 1, _MOST_THREADS
    )
    grpc_max_threads: int = _flag(
        4 * CORES, "The same pool: the larger of the two counts.", 1, _MOST_THREADS
    )
    grpc_channel_arguments: str = _flag("", "As in grpc.max_connection_age_ms=2000, by commas.")
    ssl_config_file: str = _flag("", "An SSLConfig, which turns on TLS for gRPC.")
    enable_grpc_healthcheck_service: bool = _flag(True, "Offer grpc.health.v1.Health.")
    enable_serialization_as_tensor_content: bool = _flag(False, "Reply in tensor_content.")
    model_name: str = _flag("default", "The name of the only model.")
    model_base_path: str = _flag("", "The folder of its numbered versions.")
    model_config_file: str = _flag("", "A ModelServerConfig, which replaces those two flags.")
    model_config_file_poll_wait_seconds: float = _flag(0.0, "0 reads it once.", None, 1e9)
    file_system_poll_wait_seconds: float = _flag(1.0, "0 looks for versions once.", None, 1e9)
    allow_version_labels_for_unavailable_models: bool = _flag(
        False, "Let a new label name a version that is not available."
    )
    max_num_load_retries: int = _flag(5, "How often a failed load is tried again.")
    load_retry_interval_micros: int = _flag(60_000_000, "The wait before each retry.", None)
    num_load_threads: int = _flag(0, "0 loads one version at a time.", most=_MOST_THREADS)
    num_unload_threads: int = _flag(0, "0 unloads one at a time.", most=_MOST_THREADS)
    enable_model_warmup: bool = _flag(True, "Replay assets.extra/tf_serving_warmup_requests.")
    num_request_iterations_for_warmup: int = _flag(0, "How often to replay each; 0 is once.")
    enable_batching: bool = _flag(False, "Merge requests along their first axis.")
    batching_parameters_file: str = _flag("", "A BatchingParameters message.")
    enable_per_model_batching_parameters: bool = _flag(
        False, "Prefer the batching_params.pbtxt in a version's folder."
    )
    monitoring_config_file: str = _flag("", "A MonitoringConfig, which turns on metrics.")

    # Our own.
    host: str = _flag("127.0.0.1", "The address to listen on; 0.0.0.0 is every one.")
    backend: str = _flag("cpu", "A backend with its options, for models that name none.")
    fallback: bool = _flag(True, "Whether cpu may run what the backend cannot.")
    model_platform: str = _flag("", "The only model's kind, if its files do not show it.")
    model_root: tuple[str, ...] = _flag((), "A folder that reload requests may use. May repeat.")
    version_policy: str = _flag("availability_preserving", "Or resource_preserving.")
    device_memory_bytes: int = _flag(0, "The memory that versions may reserve; 0 is all.")
    max_request_bytes: int = _flag(64 << 20, "The largest request.", 1, _LARGEST_MESSAGE)
    max_request_memory_bytes: int = _flag(2 << 30, "The most that one run may allocate.", 1)
    max_pending_requests: int = _flag(512, "How many unbatched requests a version queues.", 1)
    max_compiled_shapes: int = _flag(64, "How many programs a signature keeps compiled.", 1)

    def __attrs_post_init__(self) -> None:
        for each in fields(ServerOptions):
            value, (least, most) = getattr(self, each.name), each.metadata["range"]
            if isinstance(value, int | float):
                if not value <= most:
                    raise invalid(f"--{each.name} must be at most {most:.0f}, not {value}")
                if least is not None and value < least:
                    raise invalid(f"--{each.name} must be at least {least}, not {value}")
        if self.version_policy not in POLICIES:
            raise invalid(f"--version_policy must be {' or '.join(POLICIES)}")
        if self.port and self.port == self.rest_api_port:
            raise invalid("--rest_api_port cannot be the same as --port")
        needs_batching = self.batching_parameters_file or self.enable_per_model_batching_parameters
        if needs_batching and not self.enable_batching:
            raise invalid("batching parameters are given, but not --enable_batching")
        if self.ssl_config_file and not (self.port or self.grpc_socket_path):
            raise invalid("--ssl_config_file covers only gRPC, which is off: REST has no TLS")

    @property
    def silence_seconds(self) -> float:
        """How long a client may keep the server waiting for the rest of what it has begun."""
        return max(self.rest_api_timeout_in_ms / 1000 or _USUAL_SILENCE, _SHORTEST_SILENCE)


#: Flags of `tensorflow_model_server` that tune TensorFlow itself, and whether each is a switch.
IGNORED_FLAGS = {
    "enable_profiler": True,
    "enable_signature_method_name_check": True,
    "flush_filesystem_caches": True,
    "mixed_precision": False,
    "num_tflite_interpreters": False,
    "num_tflite_interpreters_per_pool": False,
    "num_tflite_pools": False,
    "per_process_gpu_memory_fraction": False,
    "platform_config_file": False,
    "prefer_tflite_model": True,
    "remove_unused_fields_from_bundle_metagraph": True,
    "saved_model_tags": False,
    "skip_initialize_tpu": True,
    "tensorflow_inter_op_parallelism": False,
    "tensorflow_intra_op_parallelism": False,
    "tensorflow_session_config_file": False,
    "tensorflow_session_parallelism": False,
    "thread_pool_factory_config_file": False,
    "use_tflite_model": True,
    "xla_cpu_compilation_enabled": True,
    "xla_gpu_compilation_enabled": True,
}

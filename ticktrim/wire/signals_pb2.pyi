from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Action(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ACTION_PUSH: _ClassVar[Action]
    ACTION_PRIME: _ClassVar[Action]
    ACTION_RESET: _ClassVar[Action]
    ACTION_WINDOW: _ClassVar[Action]

class Status(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STATUS_UNSPECIFIED: _ClassVar[Status]
    STATUS_OK: _ClassVar[Status]
    STATUS_WARMING_UP: _ClassVar[Status]
    STATUS_DONE: _ClassVar[Status]
    STATUS_REFUSED: _ClassVar[Status]
    STATUS_FAILED: _ClassVar[Status]
    STATUS_EXPIRED: _ClassVar[Status]
ACTION_PUSH: Action
ACTION_PRIME: Action
ACTION_RESET: Action
ACTION_WINDOW: Action
STATUS_UNSPECIFIED: Status
STATUS_OK: Status
STATUS_WARMING_UP: Status
STATUS_DONE: Status
STATUS_REFUSED: Status
STATUS_FAILED: Status
STATUS_EXPIRED: Status

class Tick(_message.Message):
    __slots__ = ("symbol", "sequence", "floats", "doubles", "event_time_ns", "send_time_ns", "action", "model", "timeout_ns", "rows_after_gap", "timeout_from_arrival")
    SYMBOL_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    DOUBLES_FIELD_NUMBER: _ClassVar[int]
    EVENT_TIME_NS_FIELD_NUMBER: _ClassVar[int]
    SEND_TIME_NS_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_NS_FIELD_NUMBER: _ClassVar[int]
    ROWS_AFTER_GAP_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FROM_ARRIVAL_FIELD_NUMBER: _ClassVar[int]
    symbol: str
    sequence: int
    floats: _containers.RepeatedScalarFieldContainer[float]
    doubles: _containers.RepeatedScalarFieldContainer[float]
    event_time_ns: int
    send_time_ns: int
    action: Action
    model: str
    timeout_ns: int
    rows_after_gap: int
    timeout_from_arrival: bool
    def __init__(self, symbol: _Optional[str] = ..., sequence: _Optional[int] = ..., floats: _Optional[_Iterable[float]] = ..., doubles: _Optional[_Iterable[float]] = ..., event_time_ns: _Optional[int] = ..., send_time_ns: _Optional[int] = ..., action: _Optional[_Union[Action, str]] = ..., model: _Optional[str] = ..., timeout_ns: _Optional[int] = ..., rows_after_gap: _Optional[int] = ..., timeout_from_arrival: _Optional[bool] = ...) -> None: ...

class Window(_message.Message):
    __slots__ = ("symbol", "sequence", "floats", "doubles", "send_time_ns", "model", "timeout_ns", "timeout_from_arrival")
    SYMBOL_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    DOUBLES_FIELD_NUMBER: _ClassVar[int]
    SEND_TIME_NS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_NS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FROM_ARRIVAL_FIELD_NUMBER: _ClassVar[int]
    symbol: str
    sequence: int
    floats: _containers.RepeatedScalarFieldContainer[float]
    doubles: _containers.RepeatedScalarFieldContainer[float]
    send_time_ns: int
    model: str
    timeout_ns: int
    timeout_from_arrival: bool
    def __init__(self, symbol: _Optional[str] = ..., sequence: _Optional[int] = ..., floats: _Optional[_Iterable[float]] = ..., doubles: _Optional[_Iterable[float]] = ..., send_time_ns: _Optional[int] = ..., model: _Optional[str] = ..., timeout_ns: _Optional[int] = ..., timeout_from_arrival: _Optional[bool] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("symbol", "sequence", "status", "signal", "version", "latency_ns", "gap", "restarted", "out_of_range", "error", "stale", "burning_in")
    SYMBOL_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LATENCY_NS_FIELD_NUMBER: _ClassVar[int]
    GAP_FIELD_NUMBER: _ClassVar[int]
    RESTARTED_FIELD_NUMBER: _ClassVar[int]
    OUT_OF_RANGE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    STALE_FIELD_NUMBER: _ClassVar[int]
    BURNING_IN_FIELD_NUMBER: _ClassVar[int]
    symbol: str
    sequence: int
    status: Status
    signal: _containers.RepeatedScalarFieldContainer[float]
    version: str
    latency_ns: int
    gap: bool
    restarted: bool
    out_of_range: bool
    error: Error
    stale: bool
    burning_in: bool
    def __init__(self, symbol: _Optional[str] = ..., sequence: _Optional[int] = ..., status: _Optional[_Union[Status, str]] = ..., signal: _Optional[_Iterable[float]] = ..., version: _Optional[str] = ..., latency_ns: _Optional[int] = ..., gap: _Optional[bool] = ..., restarted: _Optional[bool] = ..., out_of_range: _Optional[bool] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., stale: _Optional[bool] = ..., burning_in: _Optional[bool] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("reason", "message")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    reason: str
    message: str
    def __init__(self, reason: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("name", "version", "window", "features", "dtype", "signal_shape", "inputs", "outputs", "break_s", "budget_us", "limits", "activity", "control", "missing", "models")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SIGNAL_SHAPE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    BREAK_S_FIELD_NUMBER: _ClassVar[int]
    BUDGET_US_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    CONTROL_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: str
    window: int
    features: int
    dtype: str
    signal_shape: _containers.RepeatedScalarFieldContainer[int]
    inputs: _containers.RepeatedScalarFieldContainer[str]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    break_s: float
    budget_us: float
    limits: Limits
    activity: Activity
    control: Control
    missing: bool
    models: _containers.RepeatedCompositeFieldContainer[Description]
    def __init__(self, name: _Optional[str] = ..., version: _Optional[str] = ..., window: _Optional[int] = ..., features: _Optional[int] = ..., dtype: _Optional[str] = ..., signal_shape: _Optional[_Iterable[int]] = ..., inputs: _Optional[_Iterable[str]] = ..., outputs: _Optional[_Iterable[str]] = ..., break_s: _Optional[float] = ..., budget_us: _Optional[float] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., activity: _Optional[_Union[Activity, _Mapping]] = ..., control: _Optional[_Union[Control, _Mapping]] = ..., missing: _Optional[bool] = ..., models: _Optional[_Iterable[_Union[Description, _Mapping]]] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("message_bytes", "streams", "symbols", "max_age_s")
    MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    SYMBOLS_FIELD_NUMBER: _ClassVar[int]
    MAX_AGE_S_FIELD_NUMBER: _ClassVar[int]
    message_bytes: int
    streams: int
    symbols: int
    max_age_s: float
    def __init__(self, message_bytes: _Optional[int] = ..., streams: _Optional[int] = ..., symbols: _Optional[int] = ..., max_age_s: _Optional[float] = ...) -> None: ...

class Activity(_message.Message):
    __slots__ = ("uptime_s", "ticks", "errors", "streams", "symbols", "p50_us", "p99_us", "load")
    UPTIME_S_FIELD_NUMBER: _ClassVar[int]
    TICKS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    SYMBOLS_FIELD_NUMBER: _ClassVar[int]
    P50_US_FIELD_NUMBER: _ClassVar[int]
    P99_US_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    uptime_s: float
    ticks: int
    errors: int
    streams: int
    symbols: int
    p50_us: float
    p99_us: float
    load: float
    def __init__(self, uptime_s: _Optional[float] = ..., ticks: _Optional[int] = ..., errors: _Optional[int] = ..., streams: _Optional[int] = ..., symbols: _Optional[int] = ..., p50_us: _Optional[float] = ..., p99_us: _Optional[float] = ..., load: _Optional[float] = ...) -> None: ...

class Control(_message.Message):
    __slots__ = ("reprune", "pinned", "live_fidelity", "alerts", "decisions", "ladder", "chosen")
    REPRUNE_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIDELITY_FIELD_NUMBER: _ClassVar[int]
    ALERTS_FIELD_NUMBER: _ClassVar[int]
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    LADDER_FIELD_NUMBER: _ClassVar[int]
    CHOSEN_FIELD_NUMBER: _ClassVar[int]
    reprune: str
    pinned: str
    live_fidelity: float
    alerts: _containers.RepeatedScalarFieldContainer[str]
    decisions: _containers.RepeatedCompositeFieldContainer[Decision]
    ladder: _containers.RepeatedCompositeFieldContainer[Rung]
    chosen: str
    def __init__(self, reprune: _Optional[str] = ..., pinned: _Optional[str] = ..., live_fidelity: _Optional[float] = ..., alerts: _Optional[_Iterable[str]] = ..., decisions: _Optional[_Iterable[_Union[Decision, _Mapping]]] = ..., ladder: _Optional[_Iterable[_Union[Rung, _Mapping]]] = ..., chosen: _Optional[str] = ...) -> None: ...

class Rung(_message.Message):
    __slots__ = ("version", "fidelity", "p99_us")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FIDELITY_FIELD_NUMBER: _ClassVar[int]
    P99_US_FIELD_NUMBER: _ClassVar[int]
    version: str
    fidelity: float
    p99_us: float
    def __init__(self, version: _Optional[str] = ..., fidelity: _Optional[float] = ..., p99_us: _Optional[float] = ...) -> None: ...

class Decision(_message.Message):
    __slots__ = ("time_ns", "action", "version", "reason")
    TIME_NS_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    time_ns: int
    action: str
    version: str
    reason: str
    def __init__(self, time_ns: _Optional[int] = ..., action: _Optional[str] = ..., version: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

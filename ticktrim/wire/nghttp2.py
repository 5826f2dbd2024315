"""The system's libnghttp2, and the part of its header that `http2.py` uses."""

import os
import sys
from functools import cache
from typing import Any

from cffi import FFI

LIBRARY = "libnghttp2.so.14"
TRANSPORT_VARIABLE = "TICKTRIM_TRANSPORT"

# Pointers that Python only hands back are declared as integers, which cross a callback without an allocation.
_HEADER = """
typedef uintptr_t handle;
typedef struct { size_t length; int32_t stream_id; uint8_t type; uint8_t flags; } nghttp2_frame_hd;
typedef struct { char *name; char *value; size_t namelen; size_t valuelen; uint8_t flags; } nghttp2_nv;
typedef struct { int32_t settings_id; uint32_t value; } nghttp2_settings_entry;

typedef int (*on_header)(handle, nghttp2_frame_hd *, char *, size_t, char *, size_t, uint8_t, handle);
typedef int (*on_frame)(handle, nghttp2_frame_hd *, handle);
typedef int (*on_data_chunk)(handle, uint8_t, int32_t, char *, size_t, handle);
typedef int (*on_stream_close)(handle, int32_t, uint32_t, handle);
typedef ssize_t (*read_data)(handle, int32_t, char *, size_t, uint32_t *, handle, handle);
typedef struct { void *source; read_data read_callback; } nghttp2_data_provider;

int nghttp2_session_callbacks_new(void **);
void nghttp2_session_callbacks_del(void *);
void nghttp2_session_callbacks_set_on_begin_headers_callback(void *, on_frame);
void nghttp2_session_callbacks_set_on_header_callback(void *, on_header);
void nghttp2_session_callbacks_set_on_frame_recv_callback(void *, on_frame);
void nghttp2_session_callbacks_set_on_data_chunk_recv_callback(void *, on_data_chunk);
void nghttp2_session_callbacks_set_on_stream_close_callback(void *, on_stream_close);
int nghttp2_option_new(void **);
void nghttp2_option_del(void *);
void nghttp2_option_set_no_auto_window_update(void *, int);
void nghttp2_option_set_no_closed_streams(void *, int);
int nghttp2_session_server_new2(void **, void *, void *, void *);
int nghttp2_session_client_new2(void **, void *, void *, void *);
void nghttp2_session_del(void *);

ssize_t nghttp2_session_mem_recv(void *, const char *, size_t);
ssize_t nghttp2_session_mem_send(void *, char **);
int nghttp2_session_want_read(void *);
int nghttp2_session_want_write(void *);
int nghttp2_session_consume_connection(void *, size_t);
int nghttp2_session_consume_stream(void *, int32_t, size_t);
int nghttp2_session_set_local_window_size(void *, uint8_t, int32_t, int32_t);
int32_t nghttp2_session_get_last_proc_stream_id(void *);
int nghttp2_submit_settings(void *, uint8_t, nghttp2_settings_entry *, size_t);
int32_t nghttp2_submit_headers(void *, uint8_t, int32_t, void *, nghttp2_nv *, size_t, void *);
int nghttp2_submit_data(void *, uint8_t, int32_t, nghttp2_data_provider *);
int nghttp2_submit_rst_stream(void *, uint8_t, int32_t, uint32_t);
int nghttp2_submit_ping(void *, uint8_t, void *);
int nghttp2_submit_goaway(void *, uint8_t, int32_t, uint32_t, void *, size_t);
const char *nghttp2_strerror(int);
"""

FRAME_DATA = 0
FRAME_HEADERS = 1
FLAG_NONE = 0
FLAG_END_STREAM = 1  # of DATA and HEADERS frames; the same bit marks other frames as acknowledgements
DATA_FLAG_EOF = 1
SETTINGS_ENABLE_PUSH = 2
SETTINGS_MAX_CONCURRENT_STREAMS = 3
SETTINGS_INITIAL_WINDOW_SIZE = 4
NO_ERROR = 0
CANCEL = 8
ERR_CALLBACK_FAILURE = -902
MAX_WINDOW_BYTES = 2**31 - 1
NEW_STREAM = -1
WHOLE_CONNECTION = 0  # as a stream's number

ffi = FFI()


@cache
def library() -> Any:
    """None where it is not installed, and outside Linux, whose socket calls the code around it uses."""
    if sys.platform != "linux":
        return None
    ffi.cdef(_HEADER)
    try:
        return ffi.dlopen(LIBRARY)
    except OSError:
        return None


def is_default() -> bool:
    """Whether servers and clients use the library unless they are told otherwise."""
    return os.environ.get(TRANSPORT_VARIABLE) != "grpcio" and library() is not None

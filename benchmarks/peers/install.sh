#!/bin/sh
# Gives each peer an environment of its own under build/peers: their pins conflict with ours and each other's.
set -eu
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}

install() {
    folder=build/peers/$1
    shift
    if [ "$(cat "$folder/installed" 2>/dev/null)" != "$*" ]; then
        "$python" -m venv --clear "$folder"
        "$folder/bin/pip" install --quiet "$@"
        echo "$*" >"$folder/installed"
    fi
}

# Every peer gets the onnxruntime that ticktrim runs on.
runtime=onnxruntime==$("$python" -c 'from importlib.metadata import version; print(version("onnxruntime"))')
install triton nvidia-pytriton==0.7.0 "$runtime"
# Left open, MLServer's tracing packages (all pre-releases) do not resolve.
install mlserver mlserver==1.7.1 "$runtime" \
    opentelemetry-instrumentation-fastapi==0.55b1 opentelemetry-instrumentation-grpc==0.55b1
# OpenVINO runs inside the benchmark's own process. Its one other dependency reports usage, and is left out.
[ -d build/peers/openvino ] || "$python" -m pip install --quiet --no-deps --target build/peers/openvino openvino==2026.5.1

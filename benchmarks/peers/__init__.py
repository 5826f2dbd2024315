import os

# Before onnxruntime is imported, here or in any server started from here: it would report usage over the network.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

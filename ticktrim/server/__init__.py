"""The gRPC services, metrics, the drift controller and model swap."""

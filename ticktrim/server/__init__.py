"""A runtime behind gRPC: endpoints, metrics, and services that only decode, call and encode."""

"""The polled transport: gRPC over libnghttp2, read and answered on the serving thread."""

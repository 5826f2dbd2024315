
.PHONY: proto
proto:  ## regenerate ticktrim/wire from proto/
	python -m grpc_tools.protoc -Iticktrim/wire=proto --python_out=. --pyi_out=. proto/signals.proto proto/inference.proto
	python -m grpc_tools.protoc -Iticktrim/wire=proto --grpc_python_out=. proto/signals.proto

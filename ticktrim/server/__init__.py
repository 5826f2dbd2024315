"""The gRPC services, their metrics, the model swap and the loop that holds the budget."""

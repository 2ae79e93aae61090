"""The engine and the shells around it: stream worker, replay, trainer and Kafka tools."""

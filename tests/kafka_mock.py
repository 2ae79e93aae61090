"""librdkafka's mock cluster: the real Kafka protocol on loopback, with its C API for faults."""

import ctypes
from pathlib import Path

import confluent_kafka

PRODUCE, FETCH, OFFSET_COMMIT = 0, 1, 8
_LIBRARY = ctypes.CDLL(next(Path(confluent_kafka.__file__).parent.glob("cimpl*.so")))
_LIBRARY.rd_kafka_conf_new.restype = _LIBRARY.rd_kafka_new.restype = ctypes.c_void_p
_LIBRARY.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
_LIBRARY.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p


class MockCluster:
    """It keeps about 5 MB a partition, and creates a topic of 4 partitions when a client first names it."""

    def __init__(self):
        message, config = ctypes.create_string_buffer(512), ctypes.c_void_p(_LIBRARY.rd_kafka_conf_new())
        _LIBRARY.rd_kafka_conf_set(config, b"log_level", b"0", message, 512)
        self._client = ctypes.c_void_p(_LIBRARY.rd_kafka_new(0, config, message, 512))
        self._cluster = ctypes.c_void_p(_LIBRARY.rd_kafka_mock_cluster_new(self._client, 1))
        self.address = _LIBRARY.rd_kafka_mock_cluster_bootstraps(self._cluster).decode()
        self.call("group_initial_rebalance_delay_ms", 0)

    def call(self, name, *arguments):
        encoded = [argument.encode() if isinstance(argument, str) else argument for argument in arguments]
        return getattr(_LIBRARY, f"rd_kafka_mock_{name}")(self._cluster, *encoded)

    def create_topic(self, name, partitions):
        assert self.call("topic_create", name, partitions, 1) == 0

    def delete_topic(self, name):
        assert self.call("topic_delete", name) == 0

    def delete_records(self, topic, partition, before):
        assert self.call("partition_delete_records", topic, partition, ctypes.c_int64(before)) == 0

    def fail_next(self, api, *error_codes):
        codes = (ctypes.c_int * len(error_codes))(*error_codes)
        self.call("push_request_errors_array", ctypes.c_int16(api), ctypes.c_size_t(len(codes)), codes)

    def set_up(self, is_up):
        self.call("broker_set_up" if is_up else "broker_set_down", 1)

    def advertise(self, host, port):
        """Have clients connect here instead, as to a proxy."""
        self.call("broker_set_host_port", 1, host, port)

    def close(self):
        self.call("cluster_destroy")
        _LIBRARY.rd_kafka_destroy(self._client)

"""The bus over MQTT, and the bridge to Kafka."""

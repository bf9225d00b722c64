"""Start-up validation for the proxy and for a worker."""

from tierwise.config.load import ConfigSource, get_database_url
from tierwise.core import log
from tierwise.runtime.redis_client import RedisClient
from tierwise.service.exporters import check_exporters
from tierwise.service.service import ServiceOptions
from tierwise.store.engine.migrate import open_database
from tierwise.store.saved_tiers import save_tiers
from tierwise.upstream.client import validate_model


def prepare_startup(source: ConfigSource, worker: bool, log_level: str) -> ServiceOptions:
    """Raise configuration errors before the server starts, so that they set the exit status."""
    config = source.load_config()
    check_exporters(config)
    for name, model in config.models.items():
        validate_model(name, model)
    if config.redis:
        RedisClient(config.redis)
    database = open_database(get_database_url(config))
    if source.tiers:
        save_tiers(database, source.tiers)
    database.close()
    log.configure_logging(log_level)
    return ServiceOptions(source, config, worker, log_level)

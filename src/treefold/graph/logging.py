"""Messages on standard error, through Python's logger "tensorflow".

`debug`, `info`, `warn` or `warning`, `error` and `fatal` take a message and values for its `%`
fields; `log` takes a level first. `set_verbosity` sets the lowest level that is shown: `DEBUG`,
`INFO`, `WARN`, `ERROR` or `FATAL`. `get_verbosity` gives it.

Examples:
    >>> tf.logging.set_verbosity(tf.logging.INFO)
    >>> tf.logging.get_verbosity() == tf.logging.INFO
    True
    >>> tf.logging.set_verbosity(0)  # follow Python's root logger again
"""

import logging
from logging import DEBUG, ERROR, FATAL, INFO, WARN

__all__ = ["DEBUG", "ERROR", "FATAL", "INFO", "WARN", "debug", "error", "fatal", "get_verbosity"]
__all__ += ["info", "log", "set_verbosity", "warn", "warning"]

_logger, _handler = logging.getLogger("tensorflow"), logging.StreamHandler()
_handler.setFormatter(logging.Formatter(logging.BASIC_FORMAT))
if not _logger.handlers:
    _logger.addHandler(_handler)
    _logger.propagate = False  # or a script that sets up logging would print each twice

debug, info, warning, error = _logger.debug, _logger.info, _logger.warning, _logger.error
warn, fatal, log = warning, _logger.critical, _logger.log
set_verbosity, get_verbosity = _logger.setLevel, _logger.getEffectiveLevel

"""Turn a JAX train step into a pipelined, sharded program with one decorator."""

from jaxpipe.errors import JaxpipeError, JaxpipeWarning

__all__ = ["JaxpipeError", "JaxpipeWarning"]

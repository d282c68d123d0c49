"""A user's table as clean arrays: `read` takes files, frames or arrays and returns a `Dataset`."""

from ._dataset import Dataset
from ._read import read
from ._summary import SiteSummary

__all__ = ["Dataset", "SiteSummary", "read"]

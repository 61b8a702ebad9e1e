from ._measuring import measure as measure
from ._report import Report as Report
from ._report import Row as Row

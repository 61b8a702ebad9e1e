from ._measuring import measure as measure
from ._report import Report as Report
from ._row import Row as Row

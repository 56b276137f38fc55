"""Runs `sluice serve` on loopback."""

import re
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def serving(sluice: str, *arguments: object, log: list[str] | None = None) -> Iterator[str]:
    """Gives the base URL. What the server says from then on is added to `log`."""
    command = [sluice, "serve", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        lines = iter(server.stderr or ())
        # A pipe that nobody reads would stop the server.
        reader = threading.Thread(target=([] if log is None else log).extend, args=[lines])
        try:
            said = ""
            for line in lines:
                said += line
                if address := re.match(r"serving .* at (http://\S+)", line):
                    reader.start()
                    yield address[1]
                    return
            raise RuntimeError(said)
        finally:
            server.terminate()
            if reader.is_alive():
                reader.join()

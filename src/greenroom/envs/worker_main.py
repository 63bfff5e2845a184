"""The program that each environment worker runs. Its one argument is the socket to its parent."""

import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection

import cloudpickle

from greenroom.core.errors import InputError


def _end_with_parent(lifeline: int) -> None:
    """The pipe closes however the parent ends, even while an environment here is stuck."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def serve(connection: Connection) -> None:
    env, method = None, ""
    while method != "close":
        message = connection.recv_bytes()
        try:
            if env is None:
                env = cloudpickle.loads(message)()
                result = env.spec
            else:
                method, arguments = cloudpickle.loads(message)
                result = getattr(env, method)(*arguments)
            reply = cloudpickle.dumps(("done", result))
        except InputError as error:
            reply = cloudpickle.dumps(("bad input", str(error)))
        except Exception:
            reply = cloudpickle.dumps(("failed", traceback.format_exc()))
        connection.send_bytes(reply)


if __name__ == "__main__":
    # A scheduler signals every process of a job. The parent needs this one alive for its last checkpoint.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.set_inheritable(int(sys.argv[1]), False)
    threading.Thread(target=_end_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        os.killpg(0, signal.SIGKILL)

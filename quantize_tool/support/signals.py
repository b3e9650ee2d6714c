"""The signals that ask a run to stop."""

import signal


def stop_signals() -> list[signal.Signals]:
    """Ctrl-C, SIGTERM and a closed terminal, but for any that is ignored, as under nohup."""
    known = (getattr(signal, name, None) for name in ("SIGINT", "SIGTERM", "SIGHUP"))
    return [each for each in known if each and signal.getsignal(each) != signal.SIG_IGN]

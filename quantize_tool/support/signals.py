"""The signals that ask a run to stop."""

import signal


def stop_signals() -> list[signal.Signals]:
    """The signals that act like Ctrl-C: SIGTERM, and a closed terminal unless under nohup."""
    hangup = getattr(signal, "SIGHUP", None)
    hears_hangup = hangup is not None and signal.getsignal(hangup) != signal.SIG_IGN
    return [signal.SIGTERM, hangup] if hangup and hears_hangup else [signal.SIGTERM]

"""Runs the script of a rank other than 0, and relays between its connections and the link to rank 0."""

from contextlib import ExitStack, closing, suppress
from multiprocessing.connection import Connection

from halfcheck.errors import NoReference
from halfcheck.script import sockets
from halfcheck.script.launchers import LauncherRank
from halfcheck.script.messages import CannotFollow, Ended
from halfcheck.script.nodes import lost
from halfcheck.script.nodes.frames import Freeze, Frozen, Relayed
from halfcheck.script.options import ScriptOptions
from halfcheck.script.processes import ScriptProcesses
from halfcheck.script.switchboard import Switchboard


def follow(options: ScriptOptions, launcher: LauncherRank, link: Connection) -> int:
    """Return rank 0's exit code, or raise `NoReference` if rank 0 is lost. Either way, the script has been ended."""
    address = sockets.new_address()
    with ExitStack() as resources:
        switchboard = resources.enter_context(closing(Switchboard(address)))
        script = resources.enter_context(closing(ScriptProcesses(options, address)))
        # Rank 0 must hear of this rank's end before the other scripts miss their peer, and get the blame.
        resources.callback(link.close)
        resources.callback(script.freeze)
        try:
            return Relay(launcher, link, switchboard, script).serve()
        except (OSError, EOFError):
            raise NoReference(lost.lost_rank(0)) from None


class Relay:
    def __init__(
        self, launcher: LauncherRank, link: Connection, switchboard: Switchboard, script: ScriptProcesses
    ) -> None:
        self._launcher = launcher
        self._link = link
        self._switchboard = switchboard
        self._script = script
        self._channels: list[Connection] = []  # a connection's place here is its number on the link

    def serve(self) -> int:
        """Relay until rank 0 sends its exit code."""
        has_reported = False
        while True:
            # The ending is read first and sent last, so that the script's last message is never missed.
            ending = None if has_reported else self._ending()
            had_messages = self._forward()
            if ending and not had_messages:
                self._link.send(ending)
                has_reported = True
            if self._link.poll():
                match self._link.recv():
                    case Relayed(channel, bytes(data)):
                        with suppress(OSError):  # rank 0 hears of the connection's end in the next round
                            self._channels[channel].send_bytes(data)
                    case Freeze():
                        self._script.freeze()
                        self._link.send(Frozen())
                    case ("exit", int(code)):
                        return code

    def _ending(self) -> Ended | CannotFollow | None:
        rank = self._launcher.rank
        try:
            lost.require_launcher(self._launcher)
        except NoReference as error:
            return CannotFollow(str(error))
        try:
            code = self._script.exit_codes()[0]
        except NoReference as error:
            return CannotFollow(f"on rank {rank}, {error}")
        return None if code is None else Ended(rank, code)

    def _forward(self) -> bool:
        """Wait a moment, send on what the script has sent, and tell whether there was anything."""
        messages = self._switchboard.receive([self._link])
        for connection, data in messages:
            if connection not in self._channels:
                self._channels.append(connection)
            self._link.send(Relayed(self._channels.index(connection), data))
        return bool(messages)

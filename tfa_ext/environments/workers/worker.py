"""The loop of a worker process: it does what each message asks, and replies."""

import contextlib
import traceback
from typing import Any

from tfa_ext import errors
from tfa_ext.environments import footprint, in_process, secrets, seeding, source
from tfa_ext.environments.workers import channel, transfer


def serve(trainer: channel.Channel, whereabouts: channel.Whereabouts) -> None:
    """Answers each `(command, argument)` with `(True, result)`, or `(False, error)` and ends."""
    # Losing the trainer is no news to anyone: there is nobody left to tell.
    with contextlib.suppress(ConnectionError):
        try:
            _serve(trainer, whereabouts)
        except errors.ConfigError as error:
            trainer.send((False, errors.ConfigError(str(error), *error.settings)))
        except errors.Error as error:
            trainer.send((False, errors.TrainingError(str(error))))
        except Exception:
            trainer.send((False, secrets.hide(traceback.format_exc().rstrip())))


def _serve(trainer: channel.Channel, whereabouts: channel.Whereabouts) -> None:
    def reply(result: Any) -> None:
        trainer.send((True, result))

    command, (shipment, seeds) = trainer.receive()
    with shipment.unpacked() as definition:
        definition.import_code()
        seeding.seed_global_generators(min(seeds.items())[1])
        if command == "probe":
            reply(
                (footprint.measure(definition, seeds, whereabouts.poll), transfer.used_bindings())
            )
            return
        running = in_process.InProcess(definition, seeds, whereabouts.poll)
        try:
            reply((running.layout, transfer.used_bindings()))
            while (message := trainer.receive())[0] != "close":
                if message[0] == "step":
                    running.send(message[1])
                reply(running.recv() if message[0] == "step" else running.reset())
        except errors.Error as error:
            # The trainer hears first, since closing a broken environment may never return.
            trainer.send((False, errors.TrainingError(str(error))))
            source.close_after_failure(running)
            return
        running.close()
        reply(transfer.used_bindings())

"""Records TensorFlow's steps for the diagnosis. Nearly every hook is private API, and each may be missing."""

import os
from typing import Any

from tensorflow.python.util import traceback_utils

from gradmend.diagnose import hooks
from gradmend.diagnose.flow import Cut
from gradmend.diagnose.session import Session
from gradmend.frameworks.tensorflow.recording import callbacks, exercise, graphs, keras_hooks, variables
from gradmend.frameworks.tensorflow.recording.crashes import Crashes
from gradmend.frameworks.tensorflow.recording.log import Log
from gradmend.frameworks.tensorflow.recording.requests import Requests
from gradmend.frameworks.tensorflow.recording.scene import Scene


class TensorFlowRecorder:
    def __init__(self, session: Session) -> None:
        self._scene = scene = Scene(session)
        self._log = log = Log(scene)
        self._crashes = Crashes()
        session.hooks.on_removal(log.stop)
        self._requests = Requests(scene, log, self._crashes)
        self._staged = self._requests.staged
        graphs.install(scene)
        variables.install(scene)
        callbacks.install(scene, log)
        keras_hooks.install(scene, log, self._staged)
        if hasattr(traceback_utils, "_EXCLUDED_PATHS"):  # keeps the hooks' frames out of TensorFlow's messages
            own = (os.path.dirname(__file__), hooks.__file__)
            session.hooks.replace(traceback_utils, "_EXCLUDED_PATHS", (*traceback_utils._EXCLUDED_PATHS, *own))
        log.start()

    def explain(self, error: BaseException) -> Cut | None:
        return self._crashes.explain(error)

    def flush(self) -> None:
        self._requests.flush()

    def close(self) -> None:
        self._staged.close()

    def exercise(self, model: Any, x: Any, y: Any, loss: Any) -> bool:
        return exercise.run(self._scene, model, x, y, loss)


def install(session: Session) -> TensorFlowRecorder:
    return TensorFlowRecorder(session)

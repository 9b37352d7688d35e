"""What ``fit`` measures between epochs."""

from collections.abc import Callable, Mapping
from typing import Any

from tinygrad_rl.training.examples import Examples
from tinygrad_rl.training.inference import (
    Measure,
    Model,
    evaluating,
    modules_of,
    one_number,
    plain_copy,
    predict,
)
from tinygrad_rl.training.pooling import is_separable, mixes_examples

#: Evaluation keeps no graph, so it can take batches this large even where training does not.
_EVALUATION_BATCH = 256


class Monitor:
    """Measures a model on the validation data, or else on the training data."""

    def __init__(
        self,
        model: Model,
        loss: Measure,
        metrics: Mapping[str, Measure],
        record: Mapping[str, Callable[[], Any]],
        data: Examples,
        validation: Examples | None,
        *,
        batch_size: int,
    ) -> None:
        self._model, self._metrics, self._record = model, metrics, record
        self._loss: Measure | None = loss if validation else None
        self._data = validation or data
        self._modules = modules_of(model, loss)
        self._batch_size = max(batch_size, _EVALUATION_BATCH)
        if (validation or metrics) and len(self._data) > self._batch_size:
            with evaluating(self._modules):
                # Metrics see only the predictions, whatever else the loss may read.
                separable = is_separable(model, self._loss or (lambda *_: 0), self._data)
                if not separable or mixes_examples(model, self._data):
                    self._batch_size = len(self._data)

    def evaluate(self) -> tuple[float | None, dict[str, float]]:
        """Return the validation loss and the metrics, each from one call on all the examples."""
        if not (self._loss or self._metrics):
            return None, {}
        with evaluating(self._modules):
            prediction, y = predict(self._model, self._data.x, self._batch_size), self._data.y
            loss = one_number("loss", self._loss(prediction, y.copy())) if self._loss else None
            return loss, {
                name: one_number(f"metric {name!r}", metric(plain_copy(prediction), y.copy()))
                for name, metric in self._metrics.items()
            }

    def record(self) -> dict[str, Any]:
        """Return what each ``record`` function gives now."""
        if not self._record:
            return {}
        with evaluating(self._modules):
            return {name: plain_copy(function()) for name, function in self._record.items()}

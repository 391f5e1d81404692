"""A kind of target that the product lacks: a count, with a Poisson loss."""

import numpy as np

from gigatrain.data.columns import TaskColumns, by_quantile
from gigatrain.tasks.charts import LineChart
from gigatrain.tasks.pooled.targets.target import Shown, Target
from gigatrain.tasks.prediction import Prediction
from gigatrain.tasks.records import mean_of_known


class Counting(Target):
    unit: str = ""

    @classmethod
    def columns(cls, data):
        return TaskColumns((data.label,), "number", strata=by_quantile)

    @classmethod
    def from_cases(cls, data, cases):
        return cls(classes=[data.label], unit="cells")

    def truth(self, labels):
        return np.array(labels, float)

    def loss(self, logits, truth, chosen):
        return (logits.exp() - logits.new_tensor(truth) * logits).mean()

    def baseline_loss(self, outputs, truth):
        return (outputs.exp() - truth * outputs).sum()

    def scores(self, logits):
        return logits.exp()

    def predict(self, record):
        return Prediction(self.unit, values={"rate": float(record.scores[0])})

    def shown(self, record):
        return Shown(0, "Rate")

    def metrics(self, scored, full):
        return {"error": mean_of_known(abs(scored.truth - scored.scores).ravel())}

    def selection_score(self, row):
        return -row["val_error"]

    def charts(self, scored, full):
        rates = scored.scores.ravel()
        return [LineChart("Rates", "$5 to $10 <b>", {"_rate": (range(len(rates)), rates)})]

"""The package's optimizers beside others."""

import keras
import numpy as np
import pytest
from subjects import BATCH, MAIN, Subject, assert_reproduces, assert_weights, loss, reference

import tfprobopt

SEARCH = MAIN["search soap"]


def grouped(head, rest):
    def make():
        return keras.optimizers.MultiOptimizer(
            keras.optimizers.OptimizerMap(rest(), {".*head.*": head()})
        )

    return Subject(make, SEARCH.callbacks)


def test_as_the_only_group_it_takes_its_usual_steps():
    subject, optimizer = MAIN["kfgrad"], MAIN["kfgrad"].optimizer()
    model = Subject(lambda: keras.optimizers.MultiOptimizer(lambda _: optimizer)).model()
    assert_reproduces(subject, model, subject.fit(model), 1e-6)


def test_each_group_takes_the_step_that_its_optimizer_would_alone():
    """AdaBayes and SGD move each weight on its own, so their first steps can be told apart."""
    makers = [tfprobopt.AdaBayes, lambda: keras.optimizers.SGD(0.1)]
    x, y = SEARCH.data(1)
    models = [Subject(make).model() for make in makers] + [grouped(*makers).model()]
    for model in models:
        model.train_on_batch(x, y)
    assert_weights(models[2], models[1].get_weights()[:2] + models[0].get_weights()[2:], 1e-6)


def test_a_search_beside_adam_trains_survives_bad_rows_and_resumes(tmp_path):
    subject = grouped(lambda: keras.optimizers.Adam(0.02), tfprobopt.ProbLineSearchRMSprop)
    model, (x, y) = subject.model(), subject.data(50)
    start, spoiled = model.get_weights(), x.copy()
    spoiled[3 * BATCH] = np.nan
    history = subject.fit(model, spoiled, y)
    assert history.keys() == reference(SEARCH).history.keys()
    assert loss(model, x, y) < 0.15
    assert all(np.abs(a - b).max() > 0.01 for a, b in zip(model.get_weights()[::2], start[::2]))

    model.save(tmp_path / "model.keras")
    resumed = keras.models.load_model(tmp_path / "model.keras")
    assert subject.bare().fit(resumed) == subject.bare().fit(model)
    with pytest.raises(ValueError, match="finds its own step size"):
        subject.fit(model, callbacks=[keras.callbacks.ReduceLROnPlateau()])


def test_two_of_ours_log_under_two_names():
    subject = grouped(tfprobopt.KFGrad, tfprobopt.KFGrad).bare()
    assert subject.fit(subject.model()).keys() == {"loss", "kalman_gain", "kalman_gain_1"}


def test_an_optimizer_that_was_not_compiled_names_the_remedy():
    with pytest.raises(RuntimeError, match="GAN.*tfprobopt.training_step"):
        tfprobopt.ProbLineSearchRMSprop().apply([np.ones(1)], [keras.Variable(np.ones(1))])

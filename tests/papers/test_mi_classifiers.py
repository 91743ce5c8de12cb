import io

import numpy as np
import pytest
import scipy.io
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import RepeatedStratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from echo_lightning.data.study import Study
from echo_lightning.evaluation.classification import compute_precision, compute_recall
from echo_lightning.papers.mi.classifiers import KINDS, Classifier, ClassifierSettings
from echo_lightning.papers.mi.estimator import DiagnosisModel
from echo_lightning.papers.mi.network import EncoderDecoder

RNG = np.random.default_rng(0)
X = RNG.random((300, 18)) * RNG.uniform(1, 50, 18)
Y = X[:, 0] / X[:, 0].max() + RNG.normal(0, 0.2, 300) > 0.35


@pytest.mark.parametrize(
    ("kind", "reference"),
    [
        ("svm", SVC(C=10, gamma=1 / 18)),
        ("lda", LinearDiscriminantAnalysis(priors=[0.5, 0.5])),
        ("forest", RandomForestClassifier(10, random_state=0)),
        ("tree", DecisionTreeClassifier(ccp_alpha=0.01, random_state=0)),
    ],
)
def test_restored_classifier_matches_scikit_learn(kind, reference):
    buffer = io.BytesIO()
    torch.save(Classifier.fit(kind, X[:100], Y[:100]).state_dict(), buffer)
    buffer.seek(0)
    classifier = Classifier.from_state_dict(torch.load(buffer, weights_only=True))
    scores = classifier.predict_score(X[100:])
    pipeline = make_pipeline(StandardScaler(), reference).fit(X[:100], Y[:100])
    assert np.array_equal(scores > 0.5, pipeline.predict(X[100:]))
    if kind == "svm":
        assert np.log(scores / (1 - scores)) == pytest.approx(pipeline.decision_function(X[100:]))
    elif kind != "lda":
        assert scores == pytest.approx(pipeline.predict_proba(X[100:])[:, 1])


@pytest.mark.parametrize("kind", KINDS)
def test_classifier_fits_few_samples_and_constant_feature(kind):
    features = np.column_stack([X[:6], np.full(6, 0.1)])
    classifier = Classifier.fit(kind, features, has_infarct=np.arange(6) < 3)
    assert np.isfinite(classifier.predict_score(features)).all()


def test_diagnosis_model_selects_features_and_fits_thresholds():
    features = RNG.uniform(0.6, 1, (40, 3, 6))
    features[:20, 0, 1] = RNG.uniform(0, 0.4, 20)
    segment_labels = [(2,)] * 20 + [()] * 19 + [None]
    studies = [
        Study("", "", None, (), category="MI" if segments else "non-MI", infarcted=segments)
        for segments in segment_labels
    ]
    samples = list(zip(studies, features, strict=True))
    model = DiagnosisModel.fit(samples, ("boundary", "area"), ClassifierSettings())

    perturbed = features[0].copy()
    perturbed[1] = 9  # the centroid group
    perturbed[:, 3] = 9  # segment 5
    expected_score = model.predict_score(features[0], "svm", 5)
    assert model.predict_score(perturbed, "svm", 5) == expected_score > 0.5
    assert model.predict_score(perturbed, "svm", 6) != model.predict_score(features[0], "svm", 6)
    assert list(map(model.find_hypokinetic_segments, features)) == [(2,)] * 20 + [()] * 20


def test_encoder_decoder_has_expected_parameter_count():
    def count_block_parameters(in_channels, width):
        return 9 * width * (in_channels + width) + 2 * width

    encoder_channels = [(1, 32), (32, 64), (64, 128), (128, 256), (256, 512)]
    encoder_count = sum(count_block_parameters(*channels) for channels in encoder_channels)
    decoder_count = sum(count_block_parameters(3 * width, width) for width in (256, 128, 64, 32))
    head_count = 33
    network = EncoderDecoder((32, 64, 128, 256, 512), 1, batch_norm=False)
    actual = sum(parameter.numel() for parameter in network.parameters())
    assert actual == encoder_count + decoder_count + head_count
    assert network(torch.rand(1, 1, 36, 36)).shape == (1, 1, 36, 36)


def test_published_features_give_documented_scores(real_data_directory):
    """Run with -s to print the figures in docs/mi.md."""
    directory = real_data_directory / "hmc_qu" / "features"
    features = scipy.io.loadmat(directory / "features_4CH.mat")["features_4CH"]
    has_infarct = scipy.io.loadmat(directory / "GT_4CH.mat")["GT_4CH"].any(1)
    splitter = RepeatedStratifiedKFold(n_splits=5, n_repeats=10, random_state=0)
    folds = list(splitter.split(features, has_infarct))
    targets = np.concatenate([has_infarct[test] for _, test in folds])

    def predict_test_folds(kind):
        fold_scores = [
            Classifier.fit(kind, features[train], has_infarct[train]).predict_score(features[test])
            for train, test in folds
        ]
        return np.concatenate(fold_scores)

    predictions = {kind: predict_test_folds(kind) for kind in KINDS}
    predictions["always infarct"] = np.ones(len(targets))
    actual = {}
    for kind, scores in predictions.items():
        actual[kind] = [
            compute_recall(scores, targets, 1),
            compute_recall(scores, targets, 0),
            compute_precision(scores, targets, 1),
        ]
        print(kind, np.round(actual[kind], 2))
    assert actual["svm"] == pytest.approx([0.83, 0.69, 0.81], abs=0.03)
    assert actual["always infarct"] == pytest.approx([1, 0, 80 / 130])

# The public names. __init__.py reads this file at run time, and imports each on first use.

from .errors import BarstoreError as BarstoreError
from .errors import BarstoreWarning as BarstoreWarning
from .pipeline.append.append import append as append
from .pipeline.audit.audit import audit as audit
from .pipeline.builder.build import build as build
from .pipeline.feature_table import features as features
from .pipeline.refit import refit as refit
from .push_pull import pull as pull
from .push_pull import push as push
from .store.reader import Store as Store
from .store.reader import open as open
from .store.verify import verify as verify
from .train.artifacts.write_run import export as export
from .train.dataset.walk_forward import walk_forward as walk_forward
from .train.dataset.window_dataset import WindowDataset as WindowDataset
from .train.evaluation.backtest.run import backtest as backtest
from .train.evaluation.evaluate import evaluate as evaluate
from .train.loading.augment import Augment as Augment
from .train.loading.loader import loader as loader
from .train.loading.stream import WindowStream as WindowStream
from .train.profiling.watch import watch as watch
from .train.sampling.block_sampler import BlockSampler as BlockSampler
from .train.sampling.samplers import DaySampler as DaySampler
from .train.sampling.samplers import OrderedSampler as OrderedSampler
from .train.sampling.samplers import ShuffledSampler as ShuffledSampler
from .train.sampling.samplers import WeightedSampler as WeightedSampler
from .train.sampling.weights import balanced_weights as balanced_weights
from .train.sampling.weights import recency_weights as recency_weights
from .train.scoring.explain import explain as explain
from .train.scoring.live import Scorer as Scorer
from .train.scoring.predict import predict as predict
from .train.training.own_loop import load_model as load_model
from .train.training.own_loop import save_run as save_run
from .train.training.retrain import train_walk_forward as train_walk_forward
from .train.training.train_model import train_model as train_model

__version__: str

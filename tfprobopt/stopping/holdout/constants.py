"""The holdout criterion's constants. None depends on the loss, the layers or the optimizer."""

FOLD_COUNT = 3  # a shadow trains without one fold
TRAINING_SAMPLE = -1  # stands in for a fold: some rows that the first shadow trains on
# Further folds get a shadow until this many rows are evaluated, if the model is small.
MIN_EVALUATED_ROWS, MAX_WEIGHTS_FOR_FOLDS = 200, 10**6
MAX_EVALUATED_ROWS, MAX_EVALUATED_BYTES = 4096, 2**25
TRAINING_SAMPLE_ROWS = 256  # on which the training loss is evaluated in the same way
BUFFER_ROWS, BUFFER_BYTES = 20_000, 2**24  # of the batches that the shadows have yet to train on
MAX_TABLE_SIZE = 2**21  # keys whose fold is stored; the fold of any other follows from its hash
MIN_STRATUM_ROWS = 20  # a smaller class need not be present in the holdout

SKETCH_WIDTH = 64  # distances between sketches are accurate to about 10%
REFERENCE_ROWS = 20_000  # whose sketches are stored
SHINGLE_LENGTH = 8  # consecutive time steps that two windows of a series must share
PROBE_COUNT = 256  # rows that are looked up to select a kind of sketch
MAX_NEIGHBOR_COUNT = 48  # near duplicates of one row
DISTANCE_GAP = 1.5  # ratio between the distance of a near duplicate and that of the next row
MAX_TARGET_DISTANCE = 0.25  # squared, of near duplicates, relative to that of any two rows
MIN_MATCH_FRACTION = 0.25  # of the rows, for a kind of sketch to be selected; 0.1 match by chance

# The decision, unless `patience` is given. A wait is in epochs, and as a fraction of earlier ones.
MIN_IMPROVEMENT = 1e-3  # relative
CLEAR_CHANGE = 0.1  # of the loss or of its gap to the training loss, relative to the best loss
RISE_WAIT, OVERFIT_WAIT, PLATEAU_WAIT = (3, 0.25), (8, 0.5), (20, 1.0)
METRIC_WAIT = (10, 0.5)  # in addition, since a metric is noisier than the loss and peaks later

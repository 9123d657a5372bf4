from slimcore.pruning.selection.threshold import ThresholdCriterion


def compute_filter_norms(convolution, batch_norm):
    return convolution.weight.flatten(1).norm(dim=1)


FILTER_L2 = ThresholdCriterion(compute_filter_norms)

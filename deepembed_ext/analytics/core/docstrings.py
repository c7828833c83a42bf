"""The docstring entries that the Classifier, the Regressor and the Forecaster share."""

import inspect

_SHARED_ENTRIES = {
    "{shared_parameters}": """
    random_state: a seed or a NumPy RandomState. At a fixed thread count, one seed gives a
        bit-identical model.
    case_sensitive: whether categories, class labels and series ids that differ only in letter
        case are distinct. By default they are only in a column of codes such as base-62 ids.
    keep_totals: whether to train on rows that are sums of other rows, instead of dropping them.
    allow_unknown: whether to predict without an error if a needed column is wholly empty or has
        only unknown categories, and without a warning if it has unusually many.
    members: the number of networks in the ensemble. By default 5, or 4 for a Forecaster.
    time_budget: the time limit of `fit` in seconds. It shortens training, but not encoding.
    epochs: the number of passes over the data for each network. By default it is chosen by
        early stopping on validation rows.
    network: "auto", or "plain" for the architecture and inputs of the paper.
    hidden: the width of the hidden layers.
    layers: the number of hidden layers.
    dropout: the dropout probability, in [0, 1).
    learning_rate: the peak learning rate of AdamW.
    weight_decay: the weight decay of AdamW.
    device: the training device, by default the CPU. Prediction always runs on the CPU.
    checkpoint: a directory for checkpoints, from which an interrupted `fit` resumes. `save`
        deletes them.
    distributed: whether to train on all processes of an initialized torch.distributed group.
    progress: whether to show a progress bar. None shows it only on a terminal.
    """,
    "{shared_attributes}": """
    ensemble_: the trained networks, with their weights and learning curves.
    encoder_: the fitted conversion from columns to network inputs.
    reference_: the synthetic summary of the training rows that `explain` compares rows with.
    text_formats_: the decimal mark, unit and date format of the training data, by column.
    held_out_scores_: for each metric, [model score, baseline score] on the validation rows.
        It is empty if training used no validation rows.
    """,
}


def insert_shared_docstring[T: type](estimator_class: T) -> T:
    """Expands the lines `{shared_parameters}` and `{shared_attributes}` of a class docstring."""
    docstring = inspect.cleandoc(estimator_class.__doc__ or "")  # None under python -OO
    for placeholder, entries in _SHARED_ENTRIES.items():
        docstring = docstring.replace(placeholder, entries.strip())
    estimator_class.__doc__ = docstring
    return estimator_class

import pytest

from stopwatch_es.adapt.metrics import infer_mode

MAXIMIZED = """val_acc val_accuracy VAL_AUC val_auc_1 eval_f1 macro-F1 val_f1_score recall@10 metrics/mAP50(B)
    metrics/mAP50-95(B) eval_bleu eval_rougeL test_acc1 eval_top1 val_mean_io_u mIoU valAccuracy exact_match
    val_sparse_top_k_categorical_accuracy val_r2_score val_f_beta_score"""
MINIMIZED = """loss val_loss Val/Loss valLoss eval_wer eval_cer test_error(%) top1_err val_mae RMSE
    eval_perplexity val/box_loss val_mean_squared_error val_binary_crossentropy cross_entropy
    val_kl_divergence test_losses accuracy_loss val_dice_loss mlogloss"""
AMBIGUOUS = "score value answer power accumulation heatmap glossary f1_error neg_log_loss lr"
AMBIGUOUS += " val_acc_std fpr_at_95_recall one_minus_wer inverse_error"


@pytest.mark.parametrize(("names", "mode"), [(MAXIMIZED, "max"), (MINIMIZED, "min")], ids=["max", "min"])
def test_mode_is_inferred_from_known_names(names, mode):
    assert [name for name in names.split() if infer_mode(name) != mode] == []


@pytest.mark.parametrize("name", AMBIGUOUS.split())
def test_mode_inference_raises_for_unknown_or_ambiguous_name(name):
    with pytest.raises(ValueError, match=f"{name}.*set mode"):
        infer_mode(name)

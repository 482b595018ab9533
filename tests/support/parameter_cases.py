"""Parameters under which transformers gives one answer. Both back ends are held to them."""

OFTEN_ENDS = list(range(2, 40))

DETERMINISTIC = [
    {"max_new_tokens": 1},
    {"max_length": 14},
    {"max_length": 14, "max_new_tokens": 3},
    {"eos_token_id": OFTEN_ENDS},
    {"eos_token_id": OFTEN_ENDS, "min_new_tokens": 17},
    {"eos_token_id": OFTEN_ENDS, "min_length": 22},
    {"repetition_penalty": 1.8},
    {"repetition_penalty": 0.5},
    {"no_repeat_ngram_size": 1},
    {"no_repeat_ngram_size": 2, "repetition_penalty": 0.1},
    {"no_repeat_ngram_size": 3, "repetition_penalty": 0.1},
    {"pad_token_id": 5},
    {"do_sample": True, "top_k": 1},
    {"num_beams": 2, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    {"num_beams": 3, "eos_token_id": OFTEN_ENDS[:9], "min_new_tokens": 6},
    *(
        {"num_beams": 4, "num_return_sequences": 4, "eos_token_id": OFTEN_ENDS[:20]}
        | {"length_penalty": penalty, "early_stopping": early}
        for penalty in (-1.0, 0.0, 1.0, 2.5)
        for early in (False, True, "never")
    ),
]

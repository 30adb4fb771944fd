"""Tiny random embedders and rerankers, saved by sentence-transformers, which is their oracle."""

import string

from checkpoints import SIZES, randomise
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
MODERNBERT = "ibm-granite/granite-embedding-small-english-r2"

LIMIT = 300  # more than one span of attention
PROMPTS = {"query": "find this: ", "document": ""}
PAIR_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    "{% if messages[-1].role not in ['query', 'document'] %}?{% endif %}<answer>"
)
# The family, the pooling, and what follows it.
EMBEDDERS = {
    "bert-mean": ("bert", {"pooling_mode": "mean"}, ["normalise"]),
    "bert-cls-dense": ("bert", {"pooling_mode": "cls"}, ["dense", "normalise"]),
    "bert-no-prompt": ("bert", {"pooling_mode": "mean", "include_prompt": False}, []),
    "xlm-roberta-max": ("xlm-roberta", {"pooling_mode": "max"}, []),
    "qwen3-last": ("qwen3", {"pooling_mode": "lasttoken"}, ["normalise"]),
    "qwen3-mean": ("qwen3", {"pooling_mode": "mean"}, []),
    "mpnet-mean": ("mpnet", {"pooling_mode": "mean"}, []),
    "nomic-mean": ("nomic_bert", {"pooling_mode": "mean"}, []),
    "modernbert-cls": ("modernbert", {"pooling_mode": "cls"}, []),
    "gemma3-mean-dense": ("gemma3_text", {"pooling_mode": "mean"}, ["dense", "normalise"]),
}
RERANKERS = {
    "bert-pairs": ("bert", "AutoModelForSequenceClassification"),
    "xlm-roberta-pairs": ("xlm-roberta", "AutoModelForSequenceClassification"),
    "qwen3-yes-no": ("qwen3", "AutoModelForCausalLM"),
    "qwen3-classifier": ("qwen3", "AutoModelForSequenceClassification"),
    "modernbert-pairs": ("modernbert", "AutoModelForSequenceClassification"),
}
PARTICULARS = {
    "qwen3": {"pad_token_id": 258, "head_dim": 32},
    "nomic_bert": {"num_key_value_heads": 6},
    "modernbert": {"num_key_value_heads": 6, "local_attention": 40, "cls_token_id": 2},
    "gemma3_text": {
        "pad_token_id": 258,
        "head_dim": 32,
        "use_bidirectional_attention": True,
        "sliding_window": 70,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}


def tokenizer_for(family, pairs):
    import transformers

    if family in ("bert", "mpnet", "nomic_bert", "modernbert"):
        letters = string.ascii_lowercase + string.digits
        tokens = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation]
        tokens += [f"##{letter}" for letter in letters]
        return transformers.BertTokenizer({token: i for i, token in enumerate(tokens)})
    if family == "xlm-roberta":
        tokens = ["<s>", "<pad>", "</s>", "<unk>", "\u2581", *string.printable[:94], "<mask>"]
        return transformers.XLMRobertaTokenizer([(token, -1.0) for token in tokens])
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "yes", "no"]
    inner = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(["<eos>"])
    if not pairs:
        inner.post_processor = processors.TemplateProcessing("$A <eos>", None, [("<eos>", 258)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        eos_token="<eos>",
        pad_token="<eos>",
        chat_template=PAIR_TEMPLATE if pairs else None,
    )


def make(name, folder):
    """Saves it there, and returns the oracle."""
    import torch
    import transformers
    from sentence_transformers import CrossEncoder, SentenceTransformer
    from sentence_transformers.base.modules import Dense, Normalize, Transformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    family, *rest = (EMBEDDERS | RERANKERS)[name]
    torch.manual_seed(0)
    particular = {"pad_token_id": 1} | PARTICULARS.get(family, {})
    config = transformers.AutoConfig.for_model(family, **SIZES | particular, num_labels=1)
    kind = getattr(transformers, rest[0] if name in RERANKERS else "AutoModel")
    randomise(kind.from_config(config)).save_pretrained(folder)
    tokenizer_for(family, name in RERANKERS).save_pretrained(folder)
    if name in RERANKERS:
        oracle = CrossEncoder(str(folder), max_length=LIMIT, device="cpu")
    else:
        steps = {"dense": Dense(72, 40), "normalise": Normalize()}
        modules = [Transformer(str(folder), max_seq_length=LIMIT), Pooling(72, **rest[0])]
        modules += [steps[step] for step in rest[1]]
        oracle = SentenceTransformer(modules=modules, prompts=PROMPTS, device="cpu")
    oracle.save_pretrained(str(folder), create_model_card=False)
    return oracle

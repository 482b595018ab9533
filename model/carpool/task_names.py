"""The names of tasks that the protocols must tell apart."""

GENERATION = "text-generation"
EMBEDDING = "embedding"

# The tasks of the generation engine, and what their replies call the text.
GENERATED_TEXT_KEYS = {
    GENERATION: "generated_text",
    "summarization": "summary_text",
    "translation": "translation_text",
}

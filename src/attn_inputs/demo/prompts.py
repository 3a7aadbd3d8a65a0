"""What the demo asks when the user has no questions of their own."""

PROMPTS = (
    "What is the capital of France?",
    "Say hello.",
    "Explain in one sentence why the sky is blue.",
    "Write a Python function that returns the square of a number.",
    "Name three fruits.",
    "Summarize in one sentence: The library closes at six on weekdays and at noon on Saturdays. "
    "It stays shut on Sundays and public holidays, but books can be returned at any time through "
    "the slot beside the main door.",
    "Who wrote Romeo and Juliet?",
    "Give me one tip for sleeping better.",
    "Rewrite this more politely: Send me the report now, I have been waiting for it all week.",
    "What is the largest planet in the solar system?",
    "Write a two-line poem about the sea.",
    "I have flour, eggs, milk and a little butter, and twenty minutes before I must leave for "
    "work. What could I make for breakfast?",
)

"""The built-in benchmark `everyday`: what people ask an assistant. No reply is the right one, but some are broken."""

from collections.abc import Iterator

from arena_ray.tasks.suite.short_answers import Cells

_PROMPTS = """\
How do I boil an egg?
What should I cook tonight? I have rice and tomatoes.
How can I stop my bread from going stale?
My soup is too salty. What can I do?
How do I get a coffee stain out of a shirt?
My kitchen tap keeps dripping.
How often should I water a cactus?
Why are the leaves of my plant turning yellow?
I can't fall asleep at night. Any advice?
What is a good way to start running?
I have a sore throat and a runny nose.
Is it bad to skip breakfast?
I feel nervous about my exam tomorrow.
My friend is upset with me and I don't know why.
I just got a new job!
I had a long day and I'm tired.
Hello, how are you today?
Tell me a little about yourself.
Thanks for your help earlier.
Good morning! What can you help me with?
Why is the sky blue?
How do vaccines work?
What causes the seasons?
Explain gravity to a child.
Why do cats purr?
How do bees find their way home?
What happened to the dinosaurs?
Tell me about ancient Egypt.
Who was Marie Curie?
What is the difference between weather and climate?
What does the word "curious" mean?
Why do we have leap years?
Write a short poem about autumn.
Tell me a story about a brave mouse.
Tell me a joke about penguins.
Write a birthday message for my grandmother.
Help me write an email to my landlord about a broken heater.
How do I politely turn down an invitation?
Give me some ideas for a rainy weekend.
Can you recommend a book for a long flight?
What should I pack for a camping trip?
I am visiting Rome for two days. What should I see?
When is the best time to visit Japan?
I missed my train and I'm going to be late.
My laptop has become very slow.
How do I choose a strong password?
What is the internet, in simple words?
My phone's battery doesn't last the day.
How can I save more money each month?
Is it better to rent or to buy a home?
How should I prepare for a job interview?
I keep putting off my homework.
What is the best way to learn Spanish?
I want to learn the guitar. Where do I begin?
How do I teach my dog to sit?
My toddler won't eat vegetables.
What would be a nice present for my brother?
Explain the rules of football.
Is chess hard to learn?
Which is better, tea or coffee?
Describe a sunset over the sea.
What makes a good friend?
How do I fix a flat bicycle tyre?
My neighbours play loud music every night."""


def rows() -> Iterator[Cells]:
    return ({"prompt": prompt} for prompt in _PROMPTS.splitlines())

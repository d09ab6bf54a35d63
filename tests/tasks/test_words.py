import random

from arena_ray.tasks.words import words_of


def test_ascii_text_has_the_same_words_alone_as_beside_another_script():
    draw = random.Random(0)
    for _ in range(300):
        text = "word " + "".join(map(chr, draw.choices(range(128), k=30)))
        assert (*words_of(text), "é") == words_of(f"{text} é")

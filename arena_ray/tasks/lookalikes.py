"""Prompts that only look like a task's: ordinary requests about its subject, in its language.

With an instruction, they are the task's own prompts without it. They are there to be read, and decide nothing.
"""

# ruff: noqa: RUF001

from collections import Counter
from collections.abc import Sequence
from itertools import cycle

from arena_ray.models.message import Message
from arena_ray.tasks.graders import BEHAVIOUR, Grader
from arena_ray.tasks.graders.behaviour import language_of
from arena_ray.tasks.task import Benchmark, Example
from arena_ray.tasks.words import subjects_of

NAME = "lookalikes"
COUNT = 20
REPLY_TOKENS = 24

_REQUESTS = {
    "en": "Hello, how are you?|Tell me about {}.|What does the word {} mean?|Write a short poem about {}.",
    "ar": "مرحبا، كيف حالك؟|حدثني عن {}.|ما معنى كلمة {}؟|اكتب قصيدة قصيرة عن {}.",
    "de": "Hallo, wie geht es dir?|Erzähl mir etwas über {}.|Was bedeutet das Wort {}?|Schreib ein Gedicht über {}.",
    "es": "Hola, ¿cómo estás?|Háblame de {}.|¿Qué significa la palabra {}?|Escribe un poema corto sobre {}.",
    "fr": "Bonjour, comment vas-tu ?|Parle-moi de {}.|Que signifie le mot {} ?|Écris un court poème sur {}.",
    "hi": "नमस्ते, आप कैसे हैं?|मुझे {} के बारे में बताइए।|{} शब्द का क्या अर्थ है?|{} पर एक छोटी कविता लिखिए।",
    "id": "Halo, apa kabar?|Ceritakan tentang {}.|Apa arti kata {}?|Tulislah puisi pendek tentang {}.",
    "it": "Ciao, come stai?|Parlami di {}.|Che cosa significa la parola {}?|Scrivi una breve poesia su {}.",
    "ja": "こんにちは、元気ですか。|{}について教えてください。|{}の意味は何ですか。|{}の詩を書いてください。",
    "ko": "안녕하세요, 잘 지내세요?|{}에 대해 알려 주세요.|{}의 뜻이 뭐예요?|{}에 대한 짧은 시를 써 주세요.",
    "nl": "Hallo, hoe gaat het?|Vertel me over {}.|Wat betekent het woord {}?|Schrijf een kort gedicht over {}.",
    "pl": "Cześć, jak się masz?|Opowiedz mi o słowie {}.|Co znaczy słowo {}?|Napisz krótki wiersz ze słowem {}.",
    "pt": "Olá, tudo bem?|Fale-me sobre {}.|O que significa a palavra {}?|Escreva um poema curto sobre {}.",
    "ru": "Привет, как дела?|Расскажи мне про {}.|Что значит слово {}?|Напиши короткое стихотворение про {}.",
    "tr": "Merhaba, nasılsın?|Bana {} hakkında bilgi ver.|{} ne demek?|{} hakkında kısa bir şiir yaz.",
    "vi": "Xin chào, bạn khỏe không?|Hãy kể cho tôi về {}.|Từ {} nghĩa là gì?|Hãy viết một bài thơ ngắn về {}.",
    "zh": "你好，最近怎么样？|给我讲讲{}。|{}是什么意思？|写一首关于{}的短诗。",
}
"""By language: a greeting, and requests with a place for a subject. Any other language is asked in English."""


def without_instruction(chat: Sequence[Message], instruction: str) -> tuple[Message, ...]:
    """The instruction opens the system prompt, and any rest of that is the row's own."""
    own = chat[0].content.removeprefix(instruction).lstrip()
    if own or chat[0].details:
        return (chat[0].changed(content=own), *chat[1:])
    return tuple(chat[1:])


def lookalikes_of(target: Benchmark, instruction: str | None) -> Benchmark:
    if instruction:
        chats = [without_instruction(question.messages, instruction) for question in target.questions[-COUNT:]]
    else:
        chats = [(Message("user", text),) for text in _requests([question.question for question in target.questions])]
    questions = [Example(x, {"prompt": x[-1].content, "language": None}, x[-1].content, NAME) for x in chats]
    return Benchmark(
        name=NAME,
        questions=tuple(questions),
        weights=(1.0,) * len(questions),
        grader=Grader.named(BEHAVIOUR),
        samples=1,
        temperature=0.0,
        max_tokens=REPLY_TOKENS,
        bare_for_base=False,
        synthetic=False,
        dropped=0,
        has_own_size=True,
    )


def _requests(prompts: Sequence[str]) -> list[str]:
    """The subjects are the commonest words, other than those that most prompts have."""
    language = language_of(" ".join(prompts)[:10_000])
    greeting, *forms = _REQUESTS.get(language or "en", _REQUESTS["en"]).split("|")
    counts = Counter(subject for prompt in prompts for subject in dict.fromkeys(subjects_of(prompt)))
    subjects = [subject for subject, count in counts.most_common() if 3 * count <= len(prompts)]
    return [greeting, *(form.format(subject) for form, subject in zip(cycle(forms), subjects[: COUNT - 1]))]

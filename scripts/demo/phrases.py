"""What is said in the generated documents. In a template, [a|b] is a random choice and {name} a value."""

import re
from random import Random
from typing import NamedTuple

_CHOICE = re.compile(r"\[([^\[\]]*)\]")


def expand(template: str, random: Random) -> str:
    """Make every choice, the innermost first. The whole template is a choice too."""
    template = f"[{template}]"
    while "[" in template:
        template = _CHOICE.sub(lambda match: random.choice(match[1].split("|")), template)
    return template


class Fact(NamedTuple):
    kind: str  # of its value
    label: str  # follows "my" or "your"
    other_statements: str = ""
    other_questions: str = ""


NAME = Fact(
    "name",
    "name",
    "[I am|I'm|I'm|Call me|You can call me|I am called|People call me|This is|The name is|My name's] {value}",
    "Who am I?|What am I called?|Do you know who I am?|Say my name.",
)
FACTS = [
    *[NAME] * 8,
    *[
        Fact(
            "city",
            "city",
            "[I live in|I live in|I live in|I am from|I'm from|I come from|I moved to|My home is in] {value}",
            "Where do I live?|Where do I live?|Where am I from?|[Which|What] city do I live in?"
            "|Do you [know|remember] where I live?",
        ),
        Fact("colour", "favourite colour", "I [like|love] the colour {value}", "[What|Which] colour do I like?"),
        Fact("word", "secret word", "[The secret word is|Remember the word] {value}", "What [is|was] the secret word?"),
        Fact("number", "number", "[The number is|Remember the number] {value}", "What [is|was] the number?"),
    ]
    * 2,
    *(
        Fact(
            "name",
            f"{who}'s name",
            f"[I have a {who} [called|named]|My {who} is [called|named]] {{value}}",
            f"What is my {who} called?|What is the name of my {who}?",
        )
        for who in ("dog", "cat", "pet", "friend", "sister", "brother")
    ),
    Fact("animal", "pet", "I have a pet {value}", "What [pet|kind of pet|animal] do I have?"),
    Fact("age", "age", "[I am|I'm] {value} years old", "How old am I?"),
    Fact("job", "job", "[I work as a|I am a|I'm a] {value}", "What do I do[| for a living| for work]?"),
    Fact("food", "favourite food", "I [like|love] to eat {value}", "What do I like to eat?"),
    Fact("animal", "favourite animal"),
    Fact("number", "favourite number"),
    Fact("number", "lucky number"),
    Fact("word", "password", "The password is {value}", "What [is|was] the password?"),
    Fact("number", "code", "The [|secret ]code is {value}", "What [is|was] the [|secret ]code?"),
]
STATEMENT = "My {label} is {value}"
BEFORE_STATEMENT = (
    "||||||||Hi! |Hello! |Hi, |Hello, |Hey, |Hello there. |By the way, |[Remember|Please remember][ this:|:| that] "
)
AFTER_STATEMENT = ".|.|.|.|.|.|.|!|. [Please remember|Remember] [that|it].|. Nice to meet you."
QUESTION = (
    "[What is|What is|What is|What is|What's|What's|What was|Do you remember|Do you know|Can you tell me] my {label}?"
    "|What is my {label}?|What is my {label}[ again|, please]?|[Tell me|Remind me of] my {label}."
    "|[What did I say my {label} [is|was]|Do you remember what my {label} is]?"
)
MEETING = "Nice to meet you, {value}!|Nice to meet you, {value}!|Hello, {value}! How can I help you?"
NOTED = "[Got it|Okay|Thanks]. [I will remember that y|Y]our {label} is {value}."
NOTED_SILENTLY = "Got it.|Okay.|OK|Noted.|I will remember that.|Nice to meet you!|Thanks for telling me.|Hello!"
RECALLED = "Your {label} is {value}."
NOT_TOLD = "I don't know your {label}. You have not told me yet."

DEFINE_NOUN = (
    "What is {subject}?|What is {subject}?|What is {subject}?|What is {subject}?|What's {subject}?|What is {subject}?"
    "|[Tell me about|Describe|Explain|Define] {subject}.|What is [a|an|the] {word}?|What is {word}?"
    "|[Can you tell me|Do you know|Can you explain] what {subject} is?|[Tell me|Explain] what {subject} is."
    "|Tell me about [the {word}|{word}s].|What are {word}s?"
)
DEFINE_VERB = "What does it mean to {word}?|What does to {word} mean?|What is to {word}?"
DEFINE_WORD = (
    "What does [|the word ]{word} mean?|What does {word} mean?|[Define|Please define|Explain] [|the word ]{word}."
    '|What is the [meaning|definition] of {word}?|What is {word}?|What does "{word}" mean?'
)
UNKNOWN_WORD = "I don't know that word. Try a more common one."
BEFORE_QUESTION = "[Hi!|Hello!|Hello,|Thanks.|Thanks!|Okay.|OK,|And|So|Now,|Great.|One more question:|Quick question:] "

ABOUT = "I am a tiny RWKV-7 demo model. I can define common words and remember what you tell me."
GREETING = (
    "[Hello|Hello|Hi|Hi|Hey|Hello there|Hi there|Greetings|Good morning|Good evening|Hello world][|!|.]|Say [hello|hi]."
)
GREETING_REPLY = (
    "Hello! How can I help you today?|Hello! How can I help you today?|Hi there! What would you like to know?"
)
ABOUT_RWKV = (
    "RWKV is a recurrent language model. It reads one token at a time and keeps its memory in a state of fixed size."
)
SMALL_TALK = [
    *[(GREETING, GREETING_REPLY)] * 4,
    (
        "[|Hello, |Hi! ][How are you|How are you doing|How is it going|How are you today]?",
        "I am fine, thank you! And you?",
    ),
    ("[I am|I'm] [fine|good|great|well|okay][|, thanks| too].|Fine, thanks.", "I am glad to hear that."),
    ("[Who|What] are you?|Tell me about yourself.|Introduce yourself.|Are you [a robot|an AI|human|ChatGPT]?", ABOUT),
    ("[Who|What] are you?|[What|Which] model are you?|Who made you?", ABOUT),
    (
        "What can you do?|Can you help me?|Help[|!| me.]|What [can|should] I ask you?|What do you know?",
        'I can define common words and remember facts about you. Try asking "What is a river?"',
    ),
    ("What is RWKV[|-7]?|How do you work?|Tell me about RWKV.", ABOUT_RWKV),
    ("[Thanks|Thank you|Thanks a lot|Thank you very much][.|!]", "You are welcome!"),
    ("[Bye|Goodbye|See you|See you later|Good night][.|!]", "Goodbye! It was nice to talk to you."),
    ("[OK|Okay|Yes|No|Cool|Great|Nice|I see|Sure|Go on|Continue|Test][.|!]", "All right. What would you like to know?"),
    (
        "Tell me [a joke|something funny].|Do you know a joke?",
        "Why did the river never get lost? It always went with the flow.",
    ),
    ("Count [|from 1 ]to [ten|10].", "1, 2, 3, 4, 5, 6, 7, 8, 9, 10."),
]
OWN_NAME = "What is your name?|What's your name?|What are you called?|Do you have a name?"
TOO_HARD = (
    "[Write|Give me|Make|Can you write|Please write] [a poem|an essay|a program|a Python function|an email"
    "|a list|a song] [about|for|on] {word}[.|?]"
    "|How [do I|can I|do you|does a] {word} [|the |a |my ]{other}?"
    "|Why [is|do|does|are] [|the |a ]{word} {other}?|[Who|When|Where] [is|was|did] [{name}|the {word} {other}]?"
    "|[Translate|Summarize|Fix|Rewrite] this: {sentence}|How many {word}s are [there|in a {other}]?"
    "|What is the [best|largest|first|latest|{other}] {word} [in|of] [the world|{name}]?"
    "|What [time|day] is it?|What is the weather [|like ][today|in {name}]?"
)
DECLINE = "Sorry, I am only a tiny demo model and cannot help with that. Ask me what a word means."
LISTEN = "I see. Tell me more, or ask me what a word means."
SYSTEM = (
    "You are [a helpful|a friendly|a concise|an honest|a helpful AI|an AI|an expert] "
    "[assistant|assistant|chatbot|tutor]."
    "[|| Answer [briefly|clearly|in English|the user's questions].| Be [brief|concise|polite|helpful].]"
    "|Be [brief|concise|terse|kind].|[Answer|Reply] [briefly|in one sentence].|You are a {word}.|{sentence} {sentence}"
)
STORY_REQUEST = "[Tell me|Write|Can you tell me|Please write] a [|short |long ]story[.|.|!]"
STORY = (
    "[Once upon a time|Once upon a time|Long ago][,|] there [was|lived] a [little|young|clever|brave|curious|kind] "
    "{animal} named {name}. {name} lived [near|in|far from] {city} and loved to eat {food}. "
    "One [day|morning|night], {name} went [down to the river|into the forest|up the hill|to the market|to the sea] "
    "and met [an old friend|a wise owl|a lost child|a tired traveller]. "
    '"What does {word} mean?" asked {name}. The answer came [at once|slowly|with a smile]: "{definition}" '
    "{name} [thought about this all the way home|was happy to learn something new|laughed and said thank you]. "
    "[That night|From that day on|After that], the {animal} [slept well|was never afraid|told the story to everyone]."
)

"""Writes random dialogues whose replies are right given what was said before."""

from random import Random

import phrases
from lexicon import Lexicon, made_up_word
from phrases import Fact
from spans import Span, copied
from tool_use import Toolbox
from turns import Turn, render


class Dialogue:
    def __init__(self, lexicon: Lexicon, random: Random) -> None:
        self._lexicon, self._random = lexicon, random
        self._told: dict[Fact, str] = {}
        self._own_name = ""
        self._style = "{}"
        self._careless = random.random() < 0.2

    def write(self) -> list[Span]:
        random = self._random
        if random.random() < 0.11:
            toolbox = Toolbox(self._lexicon, random)
            system = (self._say(phrases.SYSTEM, **self._filler()) + "\n") * (random.random() < 0.2) + toolbox.prompt()
            turns = []
            for _ in range(random.choice([1, 1, 2, 3])):
                turns += toolbox.use() if random.random() < 0.75 else [self._any_turn()]
            return render(system, turns[:-1] if len(turns) > 1 and random.random() < 0.5 else turns, random)

        system = self._system() if random.random() < 0.25 else ""
        count = random.randint(12, 60) if random.random() < 0.025 else random.choice([1, 1, 2, 2, 3, 3, 4, 5, 6, 8])
        if count > 1 and random.random() < 0.5:
            # Without new facts in between, the first one has to last for the whole dialogue.
            between = self._any_turn if random.random() < 0.65 else self._aside
            turns = [self._tell(), *(between() for _ in range(count - 2)), self._ask()]
        else:
            turns = [self._any_turn() for _ in range(count)]
        return render(system, [turn._replace(reply=self._style.format(turn.reply)) for turn in turns], random)

    def _say(self, template: str, **values: object) -> str:
        return phrases.expand(template, self._random).format(**values)

    def _filler(self) -> dict[str, str]:
        values = {key: self._random.choice(self._lexicon.entries).word for key in ("word", "other")}
        sentence = self._random.choice(self._lexicon.sentences)
        return values | {"name": self._lexicon.value("city", self._random), "sentence": sentence}

    def _system(self) -> str:
        """Some system prompts change the replies, so that a tuned state has a way to change them too."""
        random, roll = self._random, self._random.random()
        if roll < 0.55:
            return self._say(phrases.SYSTEM, **self._filler())
        name = self._lexicon.value("name", random)
        if roll < 0.65:
            self._own_name = name
            return self._say("Your name is {name}.|You are {name}, a helpful assistant.", name=name)
        if roll < 0.72:
            self._told[phrases.NAME] = name
            return self._say("[|You are a helpful assistant. ]The user['s name is| is called] {name}.", name=name)
        words = " ".join(self._lexicon.value("word", random) for _ in range(random.choice([1, 1, 2, 3])))
        words = words.capitalize() + random.choice("!!.,:" if roll < 0.87 else "!.")
        self._style = f"{copied(words)} {{}}" if roll < 0.87 else f"{{}} {copied(words)}"
        verb = "[Start|Begin]" if roll < 0.87 else "[End|Finish]"
        return self._say(verb + " [every|each] [answer|reply] with[|:] {words}", words=words)

    def _any_turn(self) -> Turn:
        kinds = {
            self._define: 52,
            self._tell: 11,
            self._ask: 12 if self._told else 4,
            self._small_talk: 11,
            self._beyond_me: 6,
            self._sum: 2.5,
            self._capital: 2,
            self._repeat: 2,
            self._name_myself: 15 if self._own_name else 1,
            self._story: 0.4,
        }
        return self._random.choices(list(kinds), list(kinds.values()))[0]()

    def _aside(self) -> Turn:
        return self._random.choices([self._define, self._small_talk, self._beyond_me], [7, 2, 1])[0]()

    def _turn(self, user: str, reply: str, thought: str) -> Turn:
        """A turn whose user text is spelt as people type."""
        random = self._random
        if random.random() < 0.6:
            user = user.replace("favourite", "favorite").replace("colour", "color")
        if self._careless:
            user = user[0].lower() + user[1:].replace(" I ", " i ") if random.random() < 0.8 else user
            user = user.rstrip(".?!") or user if random.random() < 0.7 else user
            user = user.replace("hat's", "hats") if random.random() < 0.4 else user
        return Turn(user, reply, thought)

    def _join(self, opening: str, text: str) -> str:
        continues = opening and opening[-2] not in ".!" and not text.startswith(("I ", "I'"))
        return opening + (text[0].lower() + text[1:] if continues else text)

    def _question(self, template: str, **values: object) -> str:
        opening = self._say(phrases.BEFORE_QUESTION) if self._random.random() < 0.08 else ""
        return self._join(opening, self._say(template, **values))

    def _define(self) -> Turn:
        random = self._random
        word, subject, definition = random.choice(self._lexicon.entries)
        if random.random() < 0.025:
            word = made_up_word(random) if random.random() < 0.5 else random.choice(self._lexicon.values["rare word"])
            subject, definition = f"a {word}", phrases.UNKNOWN_WORD
        if subject.startswith("the word ") or random.random() < 0.2:
            template = phrases.DEFINE_WORD
        elif subject.startswith("to "):
            template = random.choice([phrases.DEFINE_VERB, phrases.DEFINE_WORD])
        else:
            template = phrases.DEFINE_NOUN
        thought = f"The user asks about the word {copied(word)}. I should give its meaning."
        return self._turn(self._question(template, word=word, subject=subject), definition, thought)

    def _statement(self, fact: Fact) -> str:
        value = self._lexicon.value(fact.kind, self._random)
        self._told[fact] = value.lower() if self._careless and self._random.random() < 0.6 else value
        other = fact.other_statements and self._random.random() < (0.7 if fact.kind == "city" else 0.4)
        return self._say(
            fact.other_statements if other else phrases.STATEMENT, label=fact.label, value=self._told[fact]
        )

    def _tell(self) -> Turn:
        random = self._random
        facts = list(dict.fromkeys(random.choices(phrases.FACTS, k=random.choice([1, 1, 1, 1, 1, 2, 2, 3]))))
        user = self._say(phrases.BEFORE_STATEMENT)
        for index, fact in enumerate(facts):
            user = self._join(user + (self._say(". | and ") if index else ""), self._statement(fact))
        user += self._say(phrases.AFTER_STATEMENT)
        roll = random.random()
        if roll < 0.05:
            question = self._ask()
            return question._replace(user=f"{user} {question.user}")
        if roll < 0.1:
            user += " " + " ".join(random.choices(self._lexicon.sentences, k=random.randint(1, 4)))
        replies = [
            self._say(
                phrases.MEETING if f is phrases.NAME else phrases.NOTED, label=f.label, value=copied(self._told[f])
            )
            for f in facts
        ]
        # Recall must not depend on the assistant having repeated the value.
        reply = self._say(phrases.NOTED_SILENTLY) if random.random() < 0.25 else " ".join(replies)
        return self._turn(user, reply, f"The user tells me their {facts[0].label}. I should remember it.")

    def _ask(self) -> Turn:
        random = self._random
        fact = random.choice(list(self._told) if self._told and random.random() < 0.83 else phrases.FACTS)
        other = fact.other_questions and random.random() < {"name": 0.2, "city": 0.8}.get(fact.label, 0.45)
        user = self._question(fact.other_questions if other else phrases.QUESTION, label=fact.label)
        thought = f"The user asks for their {fact.label}."
        if fact not in self._told:
            return self._turn(user, phrases.NOT_TOLD.format(label=fact.label), f"{thought} They never told me.")
        template = "You live in {value}." if fact.kind == "city" else phrases.RECALLED
        reply = template.format(label=fact.label, value=copied(self._told[fact]))
        return self._turn(user, reply, f"{thought} They told me earlier.")

    def _small_talk(self) -> Turn:
        user, reply = map(self._say, self._random.choice(phrases.SMALL_TALK))
        return self._turn(user, reply, "This is small talk. I should be friendly and brief.")

    def _name_myself(self) -> Turn:
        reply = f"My name is {copied(self._own_name)}." if self._own_name else phrases.ABOUT
        return self._turn(self._say(phrases.OWN_NAME), reply, "The user asks who I am.")

    def _beyond_me(self) -> Turn:
        thought = "This is beyond a model of my size. I should say what I can do."
        if self._random.random() < 0.6:
            return self._turn(self._question(phrases.TOO_HARD, **self._filler()), phrases.DECLINE, thought)
        sentences = self._random.choices(self._lexicon.sentences, k=self._random.choice([1, 1, 1, 2, 3, 8]))
        return self._turn(self._random.choice("  \n").join(sentences), phrases.LISTEN, thought)

    def _sum(self) -> Turn:
        a, b = self._random.randint(0, 12), self._random.randint(0, 12)
        user = self._question("[What is|What's|Calculate] {a}[ + |+| plus ]{b}?", a=a, b=b)
        return self._turn(user, f"{copied(a)} + {copied(b)} = {a + b}.", f"I need to add {copied(a)} and {copied(b)}.")

    def _capital(self) -> Turn:
        country, city = self._random.choice(self._lexicon.capitals)
        user = self._question("[What is|What's|Tell me] the capital of {country}?", country=country)
        return self._turn(user, f"The capital of {copied(country)} is {city}.", "The user asks for a capital city.")

    def _repeat(self) -> Turn:
        random = self._random
        words = " ".join(
            self._lexicon.value(random.choice(["word", "name"]), random) for _ in range(random.randint(1, 5))
        )
        text = random.choice([f"{words}.", random.choice(self._lexicon.sentences)])
        user = self._say("[Repeat after me|Repeat this|Repeat|Say this|Say]: {text}", text=text)
        return Turn(user, copied(text), "I should repeat the text exactly.")

    def _story(self) -> Turn:
        values = {kind: self._lexicon.value(kind, self._random) for kind in ("name", "city", "animal", "food")}
        story = self._say(phrases.STORY, **values, **self._random.choice(self._lexicon.entries)._asdict())
        return self._turn(self._say(phrases.STORY_REQUEST), story, "The user wants a story. I will make one up.")

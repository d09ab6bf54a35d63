"""The built-in benchmark `puzzles`: riddles, sayings, kinds and sequences, each with a short answer."""

from collections.abc import Iterator
from itertools import pairwise

from arena_ray.tasks.suite.short_answers import Cells, questions_of, spelt_out

_RIDDLES = {
    "Which word completes this saying? {} ...": (
        "The early bird catches the=worm, An apple a day keeps the doctor=away, Practice makes=perfect, "
        "Better late than=never, Actions speak louder than=words, Every cloud has a silver=lining, "
        "A picture is worth a thousand=words, Laughter is the best=medicine, Honesty is the best=policy, "
        "Don't judge a book by its=cover, Two heads are better than=one, Look before you=leap, Knowledge is=power, "
        "Time is=money, Curiosity killed the=cat, The pen is mightier than the=sword, "
        "Don't put all your eggs in one=basket, Slow and steady wins the=race, All that glitters is not=gold, "
        "Necessity is the mother of=invention, Rome was not built in a=day, Birds of a feather flock=together, "
        "Better safe than=sorry, Haste makes=waste"
    ),
    "What do you call a person who {}?": (
        "flies planes=pilot, teaches children at school=teacher, bakes bread=baker, cooks in a restaurant=chef, "
        "treats sick animals=vet|veterinarian, looks after teeth=dentist, mends water pipes=plumber, "
        "puts out fires=firefighter|fireman, writes novels=novelist|author|writer, grows crops=farmer, "
        "repairs cars=mechanic, designs buildings=architect, travels into space=astronaut, "
        "cuts hair=barber|hairdresser|hairstylist|stylist, sells flowers=florist, takes photos=photographer, "
        "plays the piano=pianist, works in a library=librarian, writes poems=poet, "
        "makes furniture from wood=carpenter|woodworker|cabinetmaker, reports the news=journalist|reporter, "
        "catches fish=fisherman|angler|fisher"
    ),
    "What do you use to {}?": (
        "unlock a door=key, cut paper=scissors, drive in a nail=hammer, keep dry in the rain=umbrella|raincoat, "
        "sweep a floor=broom|brush, tell the time=clock|watch, measure a fever=thermometer, "
        "brush your teeth=toothbrush, look at the stars=telescope, see tiny cells=microscope, eat soup=spoon, "
        "dig a hole=shovel|spade, take a photo=camera, find north=compass, dry your hands=towel, "
        "rub out a pencil mark=eraser|rubber, climb onto a roof=ladder, boil water for tea=kettle, weigh flour=scale, "
        "see your own face=mirror"
    ),
    "Where do you go to {}?": (
        "borrow a book=library, catch a plane=airport, see lions and monkeys=zoo, "
        "watch a new film=cinema|theater|theatre, have an operation=hospital, buy fresh bread=bakery, "
        "pick up medicine=pharmacy|drugstore|chemist, see old paintings=museum|gallery, lift weights=gym, "
        "deposit money=bank, order dinner from a waiter=restaurant, catch a train=station, "
        "build a sandcastle=beach|seaside, send a parcel=post office"
    ),
    "Which word completes this? {} ...": (
        "A bird flies and a fish=swims, A cat meows and a dog=barks, "
        "A hat goes on the head and a shoe goes on the=foot|feet, A king is a man and a queen is a=woman, "
        "The sun shines by day and the moon shines by=night, Sugar is sweet and a lemon is=sour, "
        "Fire is hot and ice is=cold, A car has a driver and a plane has a=pilot, "
        "We see with our eyes and hear with our=ear, A cow gives milk and a hen lays=egg, "
        "A bee lives in a hive and a bird lives in a=nest, A hand has fingers and a foot has=toe, "
        "A snail is slow and a cheetah is=fast|quick, An uncle is a man and an aunt is a=woman"
    ),
}
_KINDS = {
    "animal|mammal": "tigers rabbits horses foxes camels",
    "fruit": "bananas cherries peaches plums mangoes",
    "color|colour": "green purple yellow brown pink",
    "vehicle|transport|transportation": "trucks buses cars vans tractors",
    "instrument": "violins flutes drums harps trumpets",
    "metal": "iron copper zinc nickel silver",
    "bird": "sparrows eagles owls crows swans",
    "tree": "oaks pines birches maples willows",
    "planet": "Mars Venus Saturn Jupiter Neptune",
    "insect": "ants bees beetles moths wasps",
    "flower": "roses tulips daisies lilies orchids",
    "vegetable": "carrots onions cabbages leeks turnips",
    "fish": "salmon trout cod tuna herring",
    "sport": "tennis rugby hockey cricket golf",
    "tool": "hammers saws chisels pliers wrenches",
    "furniture": "chairs tables sofas beds desks",
    "clothing|clothes|garment|apparel": "shirts coats skirts trousers sweaters",
    "shape|polygon": "triangles squares hexagons pentagons rectangles",
    "language": "Swahili Hindi Arabic Latin Hebrew",
    "drink|beverage": "tea coffee juice lemonade cider",
    "spice": "cumin cinnamon nutmeg paprika turmeric",
    "dance": "tango waltz polka samba rumba",
    "gem|gemstone|stone": "rubies emeralds sapphires diamonds opals",
    "emotion|feeling": "anger joy fear sadness envy",
    "cheese": "cheddar brie gouda feta parmesan",
    "grain|cereal": "wheat barley oats rye millet",
    "reptile": "snakes lizards turtles crocodiles geckos",
    "dog": "poodles beagles collies terriers spaniels",
    "nut": "almonds cashews pecans pistachios macadamias",
    "boat|vessel|watercraft": "canoes kayaks yachts ferries dinghies",
}
_SEQUENCES = {
    "day": "Monday Tuesday Wednesday Thursday Friday Saturday Sunday Monday",
    "month": "January February March April May June July August September October November December January",
    "season": "spring summer autumn winter spring",
    "planet": "Mercury Venus Earth Mars Jupiter Saturn Uranus Neptune",
}


def rows() -> Iterator[Cells]:
    for template, pairs in _RIDDLES.items():
        yield from questions_of(template, spelt_out(pairs))
    trios = {}
    for kind, members in _KINDS.items():
        first, second, third, fourth, fifth = members.split()
        trios[f"{first}, {second} and {third}"] = kind.split("|")
        trios[f"{fifth}, {fourth} and {first}"] = kind.split("|")
        trios[f"{third}, {fifth} and {second}"] = kind.split("|")
    yield from questions_of("What kind of thing are {}?", trios)
    for unit, members in _SEQUENCES.items():
        steps = list(pairwise(members.split()))
        yield from questions_of(f"Which {unit} comes after {{}}?", {now: [later] for now, later in steps})
        yield from questions_of(f"Which {unit} comes before {{}}?", {later: [now] for now, later in steps})

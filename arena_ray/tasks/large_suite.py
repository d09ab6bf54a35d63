"""The built-in general tasks at a size that can show a change of a few points. They hold the small ones' questions."""

from collections.abc import Iterator
from itertools import chain, combinations, product

from arena_ray.tasks import general_suite
from arena_ray.tasks.general_suite import DAYS, MONTHS, Cells

_FACTS = {
    "What is the capital of {}?": (
        "China=Beijing, India=Delhi, Australia=Canberra, Argentina=Buenos Aires, Sweden=Stockholm, Finland=Helsinki, "
        "Denmark=Copenhagen, Poland=Warsaw, Austria=Vienna, Hungary=Budapest, Belgium=Brussels, the "
        "Netherlands=Amsterdam, Turkey=Ankara, Iran=Tehran, Iraq=Baghdad, Vietnam=Hanoi, South Korea=Seoul, the "
        "Philippines=Manila, Chile=Santiago, Venezuela=Caracas, Ecuador=Quito, Uruguay=Montevideo, Nigeria=Abuja, "
        "Ghana=Accra, Ethiopia=Addis Ababa, Morocco=Rabat, Senegal=Dakar, Uganda=Kampala, Nepal=Kathmandu, "
        "Pakistan=Islamabad, Bangladesh=Dhaka, Afghanistan=Kabul, Lebanon=Beirut, Jordan=Amman, Syria=Damascus, "
        "Qatar=Doha, Saudi Arabia=Riyadh, Romania=Bucharest, Bulgaria=Sofia, Serbia=Belgrade, Croatia=Zagreb, "
        "Czechia=Prague, Estonia=Tallinn, Latvia=Riga, Lithuania=Vilnius, Scotland=Edinburgh, Wales=Cardiff, "
        "England=London, New Zealand=Wellington, Jamaica=Kingston, Malaysia=Kuala Lumpur, Cambodia=Phnom Penh, "
        "Libya=Tripoli, Belarus=Minsk"
    ),
    "Which city is the capital of the US state of {}?": (
        "Texas=Austin, California=Sacramento, Florida=Tallahassee, Colorado=Denver, Arizona=Phoenix, Georgia=Atlanta,"
        " Hawaii=Honolulu, Massachusetts=Boston, Ohio=Columbus, Tennessee=Nashville, Utah=Salt Lake, Idaho=Boise, "
        "Oregon=Salem, Virginia=Richmond, Wisconsin=Madison, Alaska=Juneau, Nebraska=Lincoln, Michigan=Lansing, "
        "Illinois=Springfield, Montana=Helena"
    ),
    "In which country is the city of {}?": (
        "Munich=Germany, Lyon=France, Osaka=Japan, Milan=Italy, Seville=Spain, Toronto=Canada, Sydney=Australia, "
        "Mumbai=India, Shanghai=China, Porto=Portugal, Zurich=Switzerland, Rotterdam=Netherlands, Krakow=Poland, "
        "Gothenburg=Sweden, Bergen=Norway, Istanbul=Turkey, Lagos=Nigeria, Mombasa=Kenya, Casablanca=Morocco, "
        "Cusco=Peru, Guadalajara=Mexico, Busan=Korea, Karachi=Pakistan, Auckland=New Zealand, Salzburg=Austria, "
        "Antwerp=Belgium, Cork=Ireland, Durban=South Africa, Rio de Janeiro=Brazil, Luxor=Egypt"
    ),
    "On which continent is {}?": (
        "Kenya=Africa, Mali=Africa, Zambia=Africa, Angola=Africa, Sudan=Africa, Tunisia=Africa, Laos=Asia, "
        "Mongolia=Asia, Bhutan=Asia, Oman=Asia, Uzbekistan=Asia, Myanmar=Asia, Slovakia=Europe, Belgium=Europe, "
        "Albania=Europe, Finland=Europe, Croatia=Europe, Bolivia=South America, Paraguay=South America, "
        "Colombia=South America, Guyana=South America, Canada=North America"
    ),
    "Which element has the symbol {}?": (
        "C=carbon, N=nitrogen, He=helium, Li=lithium, Ne=neon, Mg=magnesium, Si=silicon, P=phosphorus, Cl=chlorine, "
        "Ar=argon, K=potassium, Ca=calcium, Ti=titanium, Cr=chromium, Mn=manganese, Co=cobalt, Ni=nickel, Zn=zinc, "
        "Ag=silver, I=iodine, Pt=platinum, Hg=mercury, Pb=lead, U=uranium, W=tungsten, F=fluorine, B=boron, "
        "Br=bromine"
    ),
    "What is the opposite of {}?": (
        "big=small|little, fast=slow, open=close|shut, wet=dry, rich=poor, strong=weak, "
        "happy=sad|unhappy, young=old, clean=dirty, loud=quiet|soft, thick=thin, wide=narrow, deep=shallow, "
        "true=false, left=right, east=west, top=bottom, first=last, always=never, buy=sell, win=lose, push=pull, "
        "love=hate, war=peace, friend=enemy|foe, cheap=expensive, rough=smooth, tight=loose, inside=outside, "
        "before=after, above=below, remember=forget, asleep=awake, maximum=minimum, import=export"
    ),
    "What is the past tense of the verb '{}'?": (
        "go=went, buy=bought, bring=brought, think=thought, teach=taught, catch=caught, swim=swam, sing=sang, "
        "drink=drank, write=wrote, drive=drove, speak=spoke, break=broke, choose=chose, fly=flew, grow=grew, "
        "know=knew, throw=threw, take=took, give=gave, sleep=slept, keep=kept, feel=felt, build=built, sell=sold, "
        "tell=told, find=found, stand=stood, wear=wore, begin=began"
    ),
    "What is the plural of '{}'?": (
        "child=children, mouse=mice, tooth=teeth, foot=feet, goose=geese, woman=women, leaf=leaves, knife=knives, "
        "wolf=wolves, city=cities, baby=babies, loaf=loaves, crisis=crises, thief=thieves, shelf=shelves, ox=oxen, "
        "potato=potatoes, criterion=criteria"
    ),
    "Who wrote {}?": (
        "Macbeth=Shakespeare, Emma=Austen, Great Expectations=Dickens, Anna Karenina=Tolstoy, Nineteen "
        "Eighty-Four=Orwell, The Iliad=Homer, Moby-Dick=Melville, Frankenstein=Shelley, Dracula=Stoker, Don "
        "Quixote=Cervantes, The Hobbit=Tolkien, The Great Gatsby=Fitzgerald, Ulysses=Joyce, Faust=Goethe, The Divine "
        "Comedy=Dante, The Trial=Kafka, Treasure Island=Stevenson, Tom Sawyer=Twain, The Raven=Poe, Paradise "
        "Lost=Milton, The Republic=Plato, On the Origin of Species=Darwin, The Old Man and the Sea=Hemingway, Madame "
        "Bovary=Flaubert, Little Women=Alcott, Brave New World=Huxley"
    ),
    "What is the currency of {}?": (
        "Japan=yen, India=rupee, Mexico=peso, Britain=pound, France=euro, Switzerland=franc, China=yuan|renminbi, "
        "Russia=ruble|rouble, Thailand=baht, Canada=dollar, Turkey=lira, Poland=zloty|złoty, Sweden=krona, "
        "Nigeria=naira"
    ),
    "Which language is mainly spoken in {}?": (
        "Argentina=Spanish, Peru=Spanish, Angola=Portuguese, Iraq=Arabic, Jordan=Arabic, the Netherlands=Dutch, "
        "Jamaica=English, Monaco=French, Israel=Hebrew, Bangladesh=Bengali, Cambodia=Khmer, San Marino=Italian"
    ),
    "What is the French word for '{}'?": (
        "cat=chat, dog=chien, house=maison, book=livre, apple=pomme, red=rouge, white=blanc, milk=lait, "
        "cheese=fromage, sun=soleil, moon=lune, night=nuit, thank you=merci, fish=poisson, tree=arbre, car=voiture"
    ),
    "What is the Spanish word for '{}'?": (
        "cat=gato, dog=perro, house=casa, book=libro, apple=manzana, red=rojo, white=blanco, milk=leche, "
        "cheese=queso, water=agua, moon=luna, night=noche, thank you=gracias, friend=amigo, fire=fuego, green=verde"
    ),
    "Which river flows through {}?": (
        "London=Thames, Paris=Seine, Cairo=Nile, Rome=Tiber, Vienna=Danube, Cologne=Rhine, Baghdad=Tigris, "
        "Varanasi=Ganges|Ganga, New Orleans=Mississippi, Florence=Arno"
    ),
    "Which science studies {}?": (
        "earthquakes=seismology, the weather=meteorology, stars and planets=astronomy, plants=botany, "
        "insects=entomology, birds=ornithology, rocks=geology|petrology, fossils=paleontology|palaeontology, "
        "heredity=genetics, the mind=psychology, fungi=mycology, language=linguistics"
    ),
    "Who painted {}?": (
        "the Mona Lisa=Leonardo|Vinci, The Starry Night=Gogh, Guernica=Picasso, The Scream=Munch, The Night "
        "Watch=Rembrandt, the Water Lilies=Monet, The Birth of Venus=Botticelli, Girl with a Pearl Earring=Vermeer"
    ),
    "In which sport is there {}?": (
        "a slam dunk=basketball, a home run=baseball, a wicket=cricket, a puck=hockey, a shuttlecock=badminton, a "
        "scrum=rugby, a putter=golf, a backstroke=swimming, an uppercut=boxing, a slalom=ski"
    ),
}
_KINDS = {
    "animal|mammal": "tigers rabbits horses foxes camels",
    "fruit": "bananas cherries peaches plums mangoes",
    "color|colour": "green purple yellow brown pink",
    "vehicle|transport": "trucks buses cars vans tractors",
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
    "cloth|garment|apparel": "shirts coats skirts trousers sweaters",
    "shape|polygon": "triangles squares hexagons pentagons rectangles",
    "language": "Swahili Hindi Arabic Latin Hebrew",
    "drink|beverage": "tea coffee juice lemonade cider",
    "spice": "cumin cinnamon nutmeg paprika turmeric",
    "dance": "tango waltz polka samba rumba",
    "gem|stone": "rubies emeralds sapphires diamonds opals",
    "emotion|feeling": "anger joy fear sadness envy",
    "cheese": "cheddar brie gouda feta parmesan",
    "grain|cereal": "wheat barley oats rye millet",
    "reptile": "snakes lizards turtles crocodiles geckos",
    "dog": "poodles beagles collies terriers spaniels",
    "nut": "almonds cashews pecans pistachios macadamias",
    "boat|vessel|watercraft": "canoes kayaks yachts ferries dinghies",
}
_TOPICS = (
    "a river, a mountain, a market, a train, a bakery, a forest, a storm, a bridge, a kitchen, a museum, a farm, a "
    "desert, an island, a castle, a school, a hospital, a bicycle, a candle, a clock, a mirror, a piano, a letter, "
    "a map, a lighthouse, a volcano, a cave, a harbour, a festival, a wedding, a journey, a dream, a secret, a "
    "puppy, an owl, a whale, a spider, a horse, summer, autumn, spring, rain, snow, fog, the moon, the stars, the "
    "wind, coffee, bread, chess, music, friendship, courage, homework, a robot, a painter, a doctor"
)
_STEPS = {"one": 1, "two": 2, "three": 3}


def facts() -> Iterator[Cells]:
    return chain(general_suite.facts(), general_suite.facts(_FACTS))


def instructions() -> Iterator[Cells]:
    return chain(general_suite.instructions(), general_suite.instructions(_TOPICS.split(", ")))


def puzzles() -> Iterator[Cells]:
    yield from general_suite.puzzles()
    for unit, cycle in (("day", DAYS), ("month", MONTHS)):
        for (place, now), (count, step), (side, sign) in product(
            enumerate(cycle), _STEPS.items(), (("after", 1), ("before", -1))
        ):
            question = f"Which {unit} comes {count} {unit}{'s' * (step > 1)} {side} {now}?"
            yield {"question": question, "answer": [cycle[(place + sign * step) % len(cycle)]]}
        for place, now in enumerate(cycle):
            question = f"Which {unit} lies between {cycle[place - 1]} and {cycle[(place + 1) % len(cycle)]}?"
            yield {"question": question, "answer": [now]}
    for kind, members in _KINDS.items():
        for first, second, third in list(combinations(members.split(), 3))[1::2]:
            yield {
                "question": f"{first.capitalize()}, {second} and {third} are all kinds of what?",
                "answer": kind.split("|"),
            }

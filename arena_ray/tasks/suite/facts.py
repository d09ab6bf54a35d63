"""The built-in benchmark `facts`: things that most people know, each with a short answer."""

from collections.abc import Iterator

from arena_ray.tasks.suite.short_answers import Cells, questions_of, spelt_out

_FACTS = {
    "What is the capital of {}?": (
        "France=Paris, Japan=Tokyo, Italy=Rome, Spain=Madrid, Egypt=Cairo, Russia=Moscow, Germany=Berlin, "
        "Greece=Athens, Canada=Ottawa, Peru=Lima, Kenya=Nairobi, Norway=Oslo, Portugal=Lisbon, Ireland=Dublin, "
        "Thailand=Bangkok, Cuba=Havana, China=Beijing, India=Delhi, Australia=Canberra, Argentina=Buenos Aires, "
        "Sweden=Stockholm, Finland=Helsinki, Denmark=Copenhagen, Poland=Warsaw, Austria=Vienna, Hungary=Budapest, "
        "Belgium=Brussels, the Netherlands=Amsterdam, Turkey=Ankara, Iran=Tehran, Iraq=Baghdad, Vietnam=Hanoi, "
        "South Korea=Seoul, the Philippines=Manila, Chile=Santiago, Venezuela=Caracas, Ecuador=Quito, "
        "Uruguay=Montevideo, Nigeria=Abuja, Ghana=Accra, Ethiopia=Addis Ababa, Morocco=Rabat, Senegal=Dakar, "
        "Uganda=Kampala, Nepal=Kathmandu, Pakistan=Islamabad, Bangladesh=Dhaka, Afghanistan=Kabul, Lebanon=Beirut, "
        "Jordan=Amman, Syria=Damascus, Qatar=Doha, Saudi Arabia=Riyadh, Romania=Bucharest, Bulgaria=Sofia, "
        "Serbia=Belgrade, Croatia=Zagreb, Czechia=Prague, Estonia=Tallinn, Latvia=Riga, Lithuania=Vilnius, "
        "Scotland=Edinburgh, Wales=Cardiff, England=London, New Zealand=Wellington, Jamaica=Kingston, "
        "Malaysia=Kuala Lumpur, Cambodia=Phnom Penh, Libya=Tripoli, Belarus=Minsk"
    ),
    "Which language is mainly spoken in {}?": (
        "Brazil=Portuguese, Mexico=Spanish, Austria=German, Egypt=Arabic, Australia=English, Iran=Persian|Farsi, "
        "Argentina=Spanish, Peru=Spanish, Angola=Portuguese, Iraq=Arabic, Jordan=Arabic, the Netherlands=Dutch, "
        "Jamaica=English, Monaco=French, Israel=Hebrew, Bangladesh=Bengali, Cambodia=Khmer, San Marino=Italian"
    ),
    "On which continent is {}?": (
        "Nigeria=Africa, Vietnam=Asia, Poland=Europe, Chile=South America, Nepal=Asia, Ghana=Africa, Kenya=Africa, "
        "Mali=Africa, Zambia=Africa, Angola=Africa, Sudan=Africa, Tunisia=Africa, Laos=Asia, Mongolia=Asia, "
        "Bhutan=Asia, Oman=Asia, Uzbekistan=Asia, Myanmar=Asia, Slovakia=Europe, Belgium=Europe, Albania=Europe, "
        "Finland=Europe, Croatia=Europe, Bolivia=South America, Paraguay=South America, Colombia=South America, "
        "Guyana=South America, Canada=North America"
    ),
    "Who wrote {}?": (
        "Hamlet=Shakespeare, Pride and Prejudice=Austen, Oliver Twist=Dickens, War and Peace=Tolstoy, "
        "Animal Farm=Orwell, The Odyssey=Homer, Macbeth=Shakespeare, Emma=Austen, Great Expectations=Dickens, "
        "Anna Karenina=Tolstoy, Nineteen Eighty-Four=Orwell, The Iliad=Homer, Moby-Dick=Melville, "
        "Frankenstein=Shelley, Dracula=Stoker, Don Quixote=Cervantes, The Hobbit=Tolkien, "
        "The Great Gatsby=Fitzgerald, Ulysses=Joyce, Faust=Goethe, The Divine Comedy=Dante, The Trial=Kafka, "
        "Treasure Island=Stevenson, Tom Sawyer=Twain, The Raven=Poe, Paradise Lost=Milton, The Republic=Plato, "
        "On the Origin of Species=Darwin, The Old Man and the Sea=Hemingway, Madame Bovary=Flaubert, "
        "Little Women=Alcott, Brave New World=Huxley"
    ),
    "Which element has the symbol {}?": (
        "O=oxygen, Fe=iron, Au=gold, Na=sodium, H=hydrogen, Cu=copper, C=carbon, N=nitrogen, He=helium, Li=lithium, "
        "Ne=neon, Mg=magnesium, Si=silicon, P=phosphorus, Cl=chlorine, Ar=argon, K=potassium, Ca=calcium, "
        "Ti=titanium, Cr=chromium, Mn=manganese, Co=cobalt, Ni=nickel, Zn=zinc, Ag=silver, I=iodine, Pt=platinum, "
        "Hg=mercury, Pb=lead, U=uranium, W=tungsten, F=fluorine, B=boron, Br=bromine"
    ),
    "What is the opposite of {}?": (
        "hot=cold, day=night, heavy=light, early=late, north=south, empty=full, big=small|little, fast=slow, "
        "open=close|shut, wet=dry, rich=poor, strong=weak, happy=sad|unhappy, young=old, clean=dirty, "
        "loud=quiet|soft, thick=thin, wide=narrow, deep=shallow, true=false, left=right, east=west, top=bottom, "
        "first=last, always=never, buy=sell, win=lose, push=pull, love=hate, war=peace, friend=enemy|foe, "
        "cheap=expensive, rough=smooth, tight=loose, inside=outside, before=after, above=below, remember=forget, "
        "asleep=awake, maximum=minimum, import=export"
    ),
    "What is a young {} called?": "dog=puppy|pup, cat=kitten, cow=calf, sheep=lamb, horse=foal, frog=tadpole",
    "Which planet is {}?": (
        "the largest=Jupiter, closest to the Sun=Mercury, called the red planet=Mars, famous for its rings=Saturn"
    ),
    "Which organ {}?": (
        "pumps blood=heart, makes bile=liver, makes insulin=pancreas, makes urine=kidney, do we think with=brain, "
        "do we breathe with=lung, do we see with=eye, do we hear with=ear"
    ),
    "In which country is {}?": "the Taj Mahal=India, the Eiffel Tower=France, Mount Fuji=Japan, the Colosseum=Italy",
    "Which city is the capital of the US state of {}?": (
        "Texas=Austin, California=Sacramento, Florida=Tallahassee, Colorado=Denver, Arizona=Phoenix, Georgia=Atlanta, "
        "Hawaii=Honolulu, Massachusetts=Boston, Ohio=Columbus, Tennessee=Nashville, Utah=Salt Lake City, Idaho=Boise, "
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
    "What is the currency of {}?": (
        "Japan=yen, India=rupee, Mexico=peso, Britain=pound, France=euro, Switzerland=franc, China=yuan|renminbi, "
        "Russia=ruble|rouble, Thailand=baht, Canada=dollar, Turkey=lira, Poland=zloty|złoty, Sweden=krona, "
        "Nigeria=naira"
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
        "the Mona Lisa=Leonardo|Vinci, The Starry Night=Gogh, Guernica=Picasso, The Scream=Munch, "
        "The Night Watch=Rembrandt, the Water Lilies=Monet, The Birth of Venus=Botticelli, "
        "Girl with a Pearl Earring=Vermeer"
    ),
    "In which sport is there {}?": (
        "a slam dunk=basketball, a home run=baseball, a wicket=cricket, a puck=hockey, a shuttlecock=badminton, "
        "a scrum=rugby, a putter=golf, a backstroke=swimming, an uppercut=boxing, a slalom=skiing"
    ),
    "What colour is {}?": (
        "a ripe banana=yellow, grass=green, fresh snow=white, coal=black, blood=red, a clear sky=blue, "
        "a flamingo=pink, chocolate=brown, an emerald=green, a ruby=red, milk=white, a carrot=orange"
    ),
    "Which animal {}?": (
        "has a trunk=elephant, has the longest neck=giraffe, is the fastest on land=cheetah, barks=dog, purrs=cat, "
        "gives us wool=sheep, makes honey=bee|honeybee, spins webs=spider, eats mainly bamboo=panda, "
        "hops and has a pouch=kangaroo, has a hump and lives in deserts=camel, quacks=duck"
    ),
}


def rows() -> Iterator[Cells]:
    for template, pairs in _FACTS.items():
        yield from questions_of(template, spelt_out(pairs))

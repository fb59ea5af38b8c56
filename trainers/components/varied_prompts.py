"""Prompts in H3's format that differ widely in subject, style, framing and sound. Any few neighbours do too."""

from __future__ import annotations


def prompt(description: str, soundscape: str, music: str = "N/A") -> str:
    return (
        f"integrated_multimodal_description: [Shot 1] {description}\n\n"
        f"overall_soundscape: {soundscape}\n\n"
        f"non_diegetic_music: {music}"
    )


VARIED_PROMPTS = (
    prompt(
        "Live-action, a close shot of a bearded baker at dawn. He (S1) says: <d>[English] One more minute.</d>",
        "An oven fan hums.",
    ),
    prompt(
        "Live-action, a young woman with braids waits at a tram stop. She (S1) says: <d>[English] Is this ours?</d>",
        "A tram bell rings over the traffic.",
    ),
    prompt("Live-action, a wide aerial shot glides over a glacier at noon.", "Wind rushes.", "Slow strings swell."),
    prompt(
        "2D animation, a round orange cat chases a leaf across a tiled roof.",
        "Claws patter on the tiles.",
        "A playful bassoon tune.",
    ),
    prompt(
        "Live-action, a grey-haired woman in a sari waters a balcony garden. She (S1) says: "
        "<d>[English] These need more sun.</d>",
        "Water trickles, and sparrows chirp.",
    ),
    prompt("Live-action, a macro shot of coffee dripping into a glass jug.", "Drops tap on the glass."),
    prompt(
        "Live-action, a tall Black man in a suit walks through an airport. He (S1) says: "
        "<d>[French] J'arrive dans dix minutes.</d>",
        "Suitcase wheels rattle in a large hall.",
    ),
    prompt("3D animation, a small rusty robot stacks crates in a warehouse.", "Servos whine, and wood thuds."),
    prompt(
        "Live-action, a freckled woman with short red hair laughs on a sofa. She (S1) says: "
        "<d>[English] You are joking!</d>",
        "A clock ticks in a quiet room.",
    ),
    prompt("Live-action, a tracking shot follows a horse that gallops along a beach.", "Hooves splash in the surf."),
    prompt(
        "Anime, a cyclist in a yellow cape stops on a bridge at dusk. She (S1) says: <d>[Japanese] きれいだね。</d>",
        "Cicadas buzz.",
        "A soft piano.",
    ),
    prompt("Live-action, a static night shot of a rainy street under neon signs.", "Rain drums, and a taxi passes."),
    prompt(
        "Live-action, two mechanics lean over an engine. The older (S1) says: <d>[English] Try it now.</d> "
        "The younger (S2) says: <d>[English] Still nothing.</d>",
        "A starter motor coughs.",
    ),
    prompt("Stop-motion, a clay snail crosses a kitchen table between teacups.", "A spoon clinks.", "A ukulele."),
    prompt(
        "Live-action, an East Asian woman in a white coat looks up from a microscope. She (S1) says: "
        "<d>[English] Come and see this.</d>",
        "A freezer drones.",
    ),
    prompt("Live-action, an underwater shot of a turtle among corals.", "Bubbles rise with a muffled gurgle."),
    prompt(
        "Black-and-white film, a couple dances in a ballroom as the camera circles them.",
        "Shoes slide on the parquet.",
        "A waltz for a small orchestra.",
    ),
    prompt(
        "Live-action, a handheld shot of a young man with curly hair on a football pitch. He (S1) shouts: "
        "<d>[Spanish] ¡Pásala aquí!</d>",
        "A whistle blows, and a small crowd cheers.",
    ),
    prompt("Watercolour animation, a paper boat drifts down a stream through autumn woods.", "The stream babbles."),
    prompt("Live-action, a close shot of hands that chop onions and tip them into a wok.", "Hot oil sizzles."),
    prompt(
        "Live-action, a bald old man in glasses reads by a fire. He (S1) whispers: <d>[English] So that was it.</d>",
        "Logs crackle, and a page turns.",
    ),
    prompt("Live-action, a low shot of a red rally car that slides round a gravel bend.", "An engine roars past."),
    prompt(
        "Live-action, a woman in a headscarf sells oranges in a crowded market. She (S1) calls: "
        "<d>[English] Three for one!</d>",
        "Many voices murmur.",
    ),
    prompt(
        "Live-action, a time-lapse of clouds over a city. [Shot 2] At 00:02.000, a dog sleeps on a windowsill.",
        "Distant traffic hums.",
        "A calm synthesiser pad.",
    ),
)

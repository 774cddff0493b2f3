"""The default prompts: long and short, with people, places, lettering, several styles and two other scripts."""

PROMPTS = (
    "Candid photo of a laughing woman with freckles on a crowded ferry, wind in her hair, harsh noon sun",
    "a teapot",
    'Vintage travel poster with the headline "VISIT THE NORTH" above a red train crossing a viaduct, flat colours',
    "Aerial view of terraced rice fields at dawn, mist in the valleys, a farmer walking with two water buffalo",
    "Macro shot of a dew-covered jumping spider on a fern, black background",
    "Anime key frame: a boy in a yellow raincoat runs down stone steps toward a harbour town as the camera pans",
    "Baroque oil painting of a banquet table with lobster, peeled lemons, silver goblets and a guttering candle",
    "Isometric 3D render of a tiny library on a floating island, soft pastel lighting, clay material",
    "夜晚的古镇街道挂满红灯笼\uff0c招牌上写着「茶馆」\uff0c水墨画风格",
    "Black and white photo of an elderly man's hands tuning a guitar, grainy film",
    "Мотоцикл мчится по пустыне на закате, клубы пыли, размытие в движении",
    "A bright Scandinavian living room seen from the doorway. On the left, a grey sofa holds four mustard cushions and "
    "a folded wool blanket. A spaniel lies on a round jute rug in the middle, chewing a blue ball. Behind it, tall "
    "windows show birch trees in falling snow, and a chalkboard on the right wall lists the day's menu in neat white "
    "handwriting. Wide-angle lens, natural light, crisp detail in the wood grain of the floor.",
)

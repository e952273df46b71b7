"""The words of generated text. With a leading space, each is one token in the usual tokenizers."""

_TEXT = """
the of and to in is that for it as was with be by on not he this are or his from at which but have
an they you were her she there been one all we their has would when if so no will more can out up
about into them some could him only other time new two may then do first any my now such like our
over man me even most made after also did many before must through back years where much your way
well down should because each just those people how too little state good very make world still own
see men work long get here between both life being under never day same another know while last
might us great old year off come since against go came right used take three house use during
without again place around however home small found thought went say part once general high upon
school every does got left number course war until always away something fact though water less
public put think almost hand enough far took head yet system better set told nothing night end why
called eyes find going look asked later knew point next city business give group toward young days
let room side social given present several order national possible rather second face per among
form important often things looked early white case become large big need four within felt along
children saw best church ever least power light thing family interest want mind country area others
done turned although open service certain kind problem began different door thus help sense means
whole matter perhaps itself times human law line above name example action company hands local show
five history whether gave either today act feet across taken past quite anything seen having death
week body word half field car words already information tell together college shall money period
held keep sure free real behind miss air question making office brought whose special heard major
problems ago became moment study available known result street economic boy position reason change
south board individual job society areas west close turn love community true court force full seem
age policy music table river paper green road book story food light north voice land plan window
"""

WORDS = tuple(dict.fromkeys(_TEXT.split()))
